/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Stands in for the kernel's maps. A table has buckets of a few entries, and a full bucket drops one. Threads
 * claim an entry by an atomic swap of its key, so none waits for another.
 */
#pragma once

#include "state.h"

#include "../hash.h"
#include "../maps.h"

#define FREE_KEY 0
#define CLAIMED_KEY 2 /* while the value is being written */

/* tracer/sources/preload/tables.py repeats this. */
static __always_inline u32 bucket_index(u64 key, u32 buckets)
{
	return (key * GOLDEN_RATIO_64_BITS >> 32) * buckets >> 32;
}

static __always_inline int find_way(u64 *keys, u64 key)
{
	for (int way = 0; way < WAYS; way++)
		if (load_acquire(keys[way]) == key)
			return way;
	return -1;
}

/* Stores a value in a bucket. `victim` is the entry that goes if there is no room. */
static long put_value(u64 *keys, void *values, u64 key, void *value, u64 size, int victim)
{
	int way = find_way(keys, key);
	u64 old;

	for (int tries = 0; way < 0 && tries < WAYS; tries++) {
		way = find_way(keys, FREE_KEY);
		old = way < 0 ? load_acquire(keys[way = (victim + tries) % WAYS]) : FREE_KEY;
		if (old == CLAIMED_KEY || !__sync_bool_compare_and_swap(&keys[way], old, CLAIMED_KEY))
			way = -1;
	}
	if (way < 0)
		return -EBUSY;
	memcpy((u8 *)values + way * size, value, size);
	store_release(keys[way], key);
	return 0;
}

static long delete_key(u64 *keys, u64 key)
{
	for (int way = 0; way < WAYS; way++) /* Two threads may each have added it. */
		if (load_acquire(keys[way]) == key)
			__sync_bool_compare_and_swap(&keys[way], key, FREE_KEY);
	return 0;
}

static __always_inline int any_way(void)
{
	return bucket_index(self->hit.now, WAYS);
}

static __always_inline struct seen_bucket *seen_bucket(u64 key)
{
	return &process.seen[bucket_index(key, process.seen_buckets)];
}

static __always_inline struct seen *lookup_seen(u64 *key)
{
	struct seen_bucket *bucket = seen_bucket(*key);
	int way = find_way(bucket->keys, *key);

	return way < 0 ? 0 : &bucket->values[way];
}

static __always_inline long update_seen(u64 *key, struct seen *value)
{
	struct seen_bucket *bucket = seen_bucket(*key);

	return put_value(bucket->keys, bucket->values, *key, value, sizeof(*value), any_way());
}

static __always_inline long delete_seen(u64 *key)
{
	return delete_key(seen_bucket(*key)->keys, *key);
}

static __always_inline struct lock_bucket *lock_bucket(struct lock_key *key)
{
	return &unforked->locks[bucket_index(key->address, process.lock_buckets)];
}

static __always_inline struct lock *lookup_lock(struct lock_key *key)
{
	struct lock_bucket *bucket = lock_bucket(key);
	int way = key->address ? find_way(bucket->keys, key->address) : -1;

	return way < 0 ? 0 : &bucket->values[way];
}

static __always_inline long update_lock(struct lock_key *key, struct lock *value)
{
	struct lock_bucket *bucket = lock_bucket(key);
	int victim = any_way();

	for (int tries = 1; tries < WAYS && bucket->values[victim].holder; tries++)
		victim = (victim + 1) % WAYS;
	return put_value(bucket->keys, bucket->values, key->address, value, sizeof(*value), victim);
}

static __always_inline long delete_lock(struct lock_key *key)
{
	return delete_key(lock_bucket(key)->keys, key->address);
}

static __always_inline struct settings *lookup_settings(u32 *key)
{
	return &process.shared->settings;
}

static __always_inline struct loss *lookup_loss(u32 *cause)
{
	return &process.shared->losses[*cause];
}

static __always_inline struct target *lookup_target(u32 *image)
{
	return &process.target;
}
