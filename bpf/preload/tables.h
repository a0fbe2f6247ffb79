/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Stands in for the kernel's maps. A table has buckets of a few entries, and a full bucket drops one. Threads
 * claim an entry by an atomic swap of its key, so none waits for another. A bucket gets its memory when it is first
 * used, so a table grows with the process.
 */
#pragma once

#include "state.h"

#include "../hash.h"
#include "../maps.h"

#define FREE_KEY 0
#define CLAIMED_KEY 2 /* while the value is being written */

struct seen_entries {
	u64 keys[WAYS];
	struct seen values[WAYS];
};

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

/*
 * Returns the entries of a bucket, which take `size` bytes, or 0 if there is no memory for them. `used` counts those
 * that the arena has given out, and `buckets` is how many the table has.
 */
static NOT_INLINED void *give_entries(u64 *bucket, u64 size, struct arena *arena, u32 *used, u32 buckets)
{
	u32 per_block = buckets / (ARENA_BLOCKS - 1) + 1, index; /* One block is spare, for the losers of races. */
	u8 **block, *entries;

	do {
		index = load_acquire(*used);
		block = &arena->blocks[index / per_block];
		if (index / per_block >= ARENA_BLOCKS)
			return 0;
		if (!load_acquire(*block)) {
			if (!(entries = map_zeros(0, per_block * size)))
				return 0;
			if (!__sync_bool_compare_and_swap(block, 0, entries))
				system_call(SYS_munmap, entries, per_block * size);
		}
	} while (!__sync_bool_compare_and_swap(used, index, index + 1));
	entries = memset(*block + index % per_block * size, 0, size); /* A forked child uses its parent's again. */
	return (void *)(__sync_val_compare_and_swap(bucket, 0, (u64)entries) ?: (u64)entries);
}

static __always_inline int any_way(void)
{
	return bucket_index(self->hit.now, WAYS);
}

static __always_inline u64 *seen_bucket(u64 key)
{
	return &process.seen[bucket_index(key, process.seen_buckets)];
}

static __always_inline struct seen *lookup_seen(u64 *key)
{
	struct seen_entries *entries = (void *)load_acquire(*seen_bucket(*key));
	int way = entries ? find_way(entries->keys, *key) : -1;

	return way < 0 ? 0 : &entries->values[way];
}

static __always_inline long update_seen(u64 *key, struct seen *value)
{
	u64 *bucket = seen_bucket(*key);
	struct seen_entries *entries = (void *)load_acquire(*bucket) ?:
		give_entries(bucket, sizeof(*entries), &process.seen_arena, &process.seen_buckets_used, process.seen_buckets);

	return entries ? put_value(entries->keys, entries->values, *key, value, sizeof(*value), any_way()) : -ENOMEM;
}

static __always_inline long delete_seen(u64 *key)
{
	struct seen_entries *entries = (void *)load_acquire(*seen_bucket(*key));

	return entries ? delete_key(entries->keys, *key) : 0;
}

/* Gives a new image an empty `seen` table, and returns whether there was memory for it. */
static int empty_seen(void)
{
	u64 *buckets = map_zeros(process.seen, process.seen_buckets * sizeof(u64));

	if (!buckets)
		return 0;
	process.seen = buckets;
	process.seen_buckets_used = 0;
	process.forgotten_count = load_acquire(process.shared->forgotten_count);
	return 1;
}

/* Has the stacks that the recorder had to drop sent again. If their list has wrapped around, that is all of them. */
static void forget_dropped_sites(void)
{
	u64 end = load_acquire(process.shared->forgotten_count), next = load_acquire(process.forgotten_count);

	if (next == end || !__sync_bool_compare_and_swap(&process.forgotten_count, next, end))
		return;
	for (u32 i = 0; end - next > MAX_FORGOTTEN && i < process.seen_buckets; i++)
		if (load_acquire(process.seen[i]))
			memset(((struct seen_entries *)process.seen[i])->keys, FREE_KEY, WAYS * sizeof(u64));
	for (; end - next - 1 < MAX_FORGOTTEN; next++)
		delete_seen(&(u64){ process.shared->forgotten[next % MAX_FORGOTTEN] });
}

static __always_inline u64 *lock_bucket(struct lock_key *key)
{
	return &unforked->locks[bucket_index(key->address, process.lock_buckets)].entries;
}

static __always_inline struct lock *lookup_lock(struct lock_key *key)
{
	struct lock_entries *entries = (void *)load_acquire(*lock_bucket(key));
	int way = entries && key->address ? find_way(entries->keys, key->address) : -1;

	return way < 0 ? 0 : &entries->values[way];
}

static __always_inline long update_lock(struct lock_key *key, struct lock *value)
{
	u64 *bucket = lock_bucket(key);
	struct lock_entries *entries = (void *)load_acquire(*bucket) ?:
		give_entries(bucket, sizeof(*entries), &process.lock_arena, &unforked->lock_buckets_used, process.lock_buckets);
	int victim = any_way();

	if (!entries) {
		count_loss(self->hit.settings, CAUSE_MAP, self->hit.now);
		return -ENOMEM;
	}
	for (int tries = 1; tries < WAYS && entries->values[victim].holder; tries++)
		victim = (victim + 1) % WAYS;
	return put_value(entries->keys, entries->values, key->address, value, sizeof(*value), victim);
}

static __always_inline long delete_lock(struct lock_key *key)
{
	struct lock_entries *entries = (void *)load_acquire(*lock_bucket(key));

	return entries ? delete_key(entries->keys, key->address) : 0;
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
