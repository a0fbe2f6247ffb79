/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Gives each lock an identity, and keeps each thread's set of held locks. */
#pragma once

#include "events.h"
#include "gilscope.h"
#include "glibc.h"
#include "hash.h"
#include "helpers.h"
#include "maps.h"
#include "memory.h"

/* ---- Identity. An address is not enough, since another lock may later live at the same address. ---- */

/* Returns what is known of the lock at `address`, or 0 if nothing is. */
static __always_inline struct lock *known_lock(struct hit *hit, u64 address)
{
	struct lock_key key = { address, hit->thread->image };

	return lookup_lock(&key);
}

/*
 * Gives the lock at `address` a birth. Returns 0 if that can't be stored. Unless the lock `is_new`, earlier waits
 * may have named it by its bare address. So it gets a birth whose low bits are 0, and its id stays the same.
 */
static __always_inline struct lock *add_lock(struct hit *hit, u64 address, int is_new)
{
	struct lock_key key = { address, hit->thread->image };
	u32 birth = (mix_hash(0, hit->now) | 1) << (is_new ? 0 : 64 - ADDRESS_BITS);
	struct lock lock = { .birth = birth, .born_in = hit->target->window };

	update_lock(&key, &lock);
	return lookup_lock(&key);
}

static __always_inline int has_birth(struct lock *lock)
{
	return lock && lock->birth;
}

/* Returns a lock's id in events: its address, with the low bits of its birth above it if that is known. */
static __always_inline u64 tagged_address(u64 address, struct lock *lock)
{
	return lock ? address | (u64)lock->birth << ADDRESS_BITS : address;
}

/* Adds the lock's birth, if it is known, to a hold that so far has only the lock's address. */
static __always_inline void set_birth(struct hit *hit, struct hold *hold, struct lock *lock)
{
	if (!lock)
		return;
	hold->lock = tagged_address(hold->lock, lock);
	hold->birth = lock->birth;
	if (lock->born_in == hit->target->window)
		hold->flags |= FLAG_PROVEN;
}

/* ---- The held set ---- */

/* Adds a hold to the thread's held set. If the set is full, the hold is only counted. */
static __always_inline void push_hold(struct hit *hit, struct hold *hold)
{
	struct thread *thread = hit->thread;
	u64 depth = thread->order.depth;

	barrier_var(depth);
	if (depth >= MAX_HELD) {
		thread->excess_holds++;
		return;
	}
	thread->held[depth] = *hold;
	thread->order.depth = depth + 1;
	thread->held_hash += mix_hash(hold->lock, hold->birth);
	thread->site_hash += hold->site;
}

/* Removes a hold from the thread's held set, and moves the last hold into its place. */
static __always_inline void drop_hold(struct thread *thread, struct hold *hold)
{
	u64 last = thread->order.depth - 1;

	barrier_var(last);
	if (last >= MAX_HELD)
		return;
	thread->held_hash -= mix_hash(hold->lock, hold->birth);
	thread->site_hash -= hold->site;
	*hold = thread->held[last];
	thread->order.depth = last;
}

/* Returns the thread's hold of the lock at `address`, or 0. The search starts at the likeliest, the last. */
static __always_inline struct hold *find_hold(struct thread *thread, u64 address)
{
	/* The index is kept in a map, so that the verifier sees one result whichever iteration found it. */
	thread->cursor = thread->order.depth;
#pragma nounroll
	for (int i = 0; i < MAX_HELD; i++) {
		u64 index;

		barrier();
		index = --thread->cursor;
		barrier_var(index);
		if (index >= MAX_HELD)
			break;
		if ((thread->held[index].lock & ADDRESS_MASK) == address)
			return &thread->held[index];
	}
	return 0;
}

/* Sends a RELEASE and ends the hold. `hold` is 0 if the lock is not in the thread's held set. */
static __always_inline void release_hold(struct hit *hit, struct hold *hold, u64 address, u32 kind, u32 flags)
{
	struct thread *thread = hit->thread;

	if (hold) {
		emit_event(hit, TYPE_RELEASE, hold->kind, hold->lock, flags | (hold->flags & FLAG_SHARED));
		thread->released = *hold;
		if (thread->last_order <= hold->since)
			thread->released.lock = 0;
		drop_hold(thread, hold);
		return;
	}
	emit_event(hit, TYPE_RELEASE, kind, tagged_address(address, known_lock(hit, address)), flags);
	if (thread->excess_holds)
		thread->excess_holds--;
}

/* Returns whether the thread still has this hold. For a pthread_once that has ended, it sends the RELEASE. */
static __always_inline int still_held(struct hit *hit, struct hold *hold)
{
	u64 address = hold->lock & ADDRESS_MASK;
	struct lock *lock;

	switch (hold->kind) {
	case KIND_MUTEX:
		return read_u32(address + MUTEX_OWNER_OFFSET) == hit->thread->ns_tid;
	case KIND_ONCE:
		/* An initializer that throws passes no return probe, but its word shows that it has ended. */
		if (read_u32(address) & ONCE_IN_PROGRESS)
			return 1;
		emit_event(hit, TYPE_RELEASE, KIND_ONCE, hold->lock, 0);
		hit->thread->once_holds--;
		return 0;
	case KIND_RWLOCK:
	case KIND_GUARD:
		return 1;
	}
	lock = known_lock(hit, address);
	return lock && lock->birth == hold->birth && lock->holder == hit->thread->tid;
}

/* Removes the holds that ended without a release by this thread. */
static __always_inline void prune_holds(struct hit *hit)
{
	struct thread *thread = hit->thread;

	if (thread->handovers == hit->target->handovers && !thread->once_holds)
		return;
	thread->handovers = hit->target->handovers;
	thread->cursor = thread->order.depth;
#pragma nounroll
	for (int i = 0; i < MAX_HELD; i++) {
		u64 index;

		barrier();
		index = --thread->cursor; /* Go downwards, since drop_hold() fills a hole with the last hold. */
		barrier_var(index);
		if (index >= MAX_HELD)
			break;
		if (!still_held(hit, &thread->held[index]))
			drop_hold(thread, &thread->held[index]);
	}
}
