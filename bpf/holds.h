/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Gives each lock an identity, and keeps each thread's set of held locks.
 *
 * A thread may hold any number of locks, but only a few are *listed* here. When the list fills up, its holds are
 * *set aside*: the recorder keeps them, and learns of their ends from the events. So no hit costs more for
 * the locks that its thread holds. tracer/recording/set_aside.py is the other half.
 */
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

#define MAX_LISTED_WHEN_DEEP 4 /* Each order copies the list, and a thread that has many locks may take many more. */

/* Adds a hold to the thread's list. Only nested initializers can fill that, since they are never set aside. */
static __always_inline void push_hold(struct hit *hit, struct hold *hold)
{
	struct thread *thread = hit->thread;
	u64 depth = thread->order.depth;

	barrier_var(depth);
	if (depth >= MAX_HELD) {
		count_loss(hit->settings, CAUSE_NESTING, hit->now);
		return;
	}
	thread->held[depth] = *hold;
	thread->order.depth = depth + 1;
	thread->held_hash += mix_hash(hold->lock, hold->birth);
	thread->site_hash += hold->site;
}

/* Removes a hold from the thread's list, and moves the last hold into its place. */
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

/* Returns the thread's listed hold of the lock at `address`, or 0. The search starts at the likeliest, the last. */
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

/* Sends the RELEASE of a hold that is not listed. It was set aside, or else it began before the window did. */
static __always_inline void release_unlisted(struct hit *hit, u64 address, u32 kind, u32 flags)
{
	struct thread *thread = hit->thread;
	struct lock *lock = known_lock(hit, address);
	u64 id = tagged_address(address, lock);

	thread->aside_hash -= mix_hash(id, lock ? lock->birth : 0);
	barrier();
	emit_event_for(hit, thread->tid, TYPE_RELEASE, kind, id, 0, UNLISTED_RELEASE, flags | gil_flag(thread));
	if (thread->aside_holds > 1)
		thread->aside_holds--;
	else
		thread->aside_holds = thread->aside_hash = thread->order.deep_since = 0;
}

/* Sends a RELEASE and ends the hold. `hold` is 0 if the lock is not in the thread's list. */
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
	release_unlisted(hit, address, kind, flags);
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

/* Sets the listed holds aside, if the list has no room for the next. An initializer's stays, since it is watched. */
static __always_inline void make_room_for_hold(struct hit *hit)
{
	struct thread *thread = hit->thread;
	struct order *order = &thread->order;
	u64 depth = order->depth;

	/* One place is left for the mutex that the next hit may find a condition wait to have taken back. */
	if (depth < (order->deep_since ? MAX_LISTED_WHEN_DEEP : MAX_HELD - 1))
		return;
	order->deep_since = order->deep_since ?: hit->now;
	order->request.since = hit->now;
	order->request.kind = KIND_NONE;
	order->tid = thread->tid;
	order->image = thread->image;
	barrier_var(depth);
	if (depth > MAX_HELD || output_order(order, sizeof(*order) + depth * sizeof(struct hold)))
		count_loss(hit->settings, CAUSE_RING, hit->now);
	thread->cursor = order->depth;
#pragma nounroll
	for (int i = 0; i < MAX_HELD; i++) {
		struct hold *hold;
		u64 index;

		barrier();
		index = --thread->cursor;
		barrier_var(index);
		if (index >= MAX_HELD)
			break;
		hold = &thread->held[index];
		if (hold->kind == KIND_GUARD || hold->kind == KIND_ONCE)
			continue;
		thread->aside_holds++;
		thread->aside_hash += mix_hash(hold->lock, hold->birth);
		drop_hold(thread, hold);
	}
}
