/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Follows the making and the destruction of locks, so that two objects at one address are told apart.
 *
 * No call shows when a std::mutex is made or destroyed, but operator delete shows when its memory is freed. Some
 * programs call that all the time, so it is watched only for a process's first calls.
 */
#pragma once

#include "events.h"
#include "gilscope.h"
#include "glibc.h"
#include "hash.h"
#include "helpers.h"
#include "holds.h"
#include "maps.h"
#include "memory.h"
#include "notes.h"
#include "orders.h"
#include "pylocks.h"

#define MAX_DELETED_WORDS 64 /* Only the start of a larger object is searched for mutexes. */
#define CHUNK_FLAGS 15ULL /* glibc's malloc keeps a block's size, with these bits, in the word before it. */

/* Returns whether deletions are still watched, and counts one step of that work. */
static __always_inline int spend_on_deletes(struct hit *hit)
{
	if ((s32)hit->target->deletes_left <= 0)
		return 0;
	if (!--hit->target->deletes_left)
		send_note(hit, WHAT_MANY_DELETES, hit->thread->image, bpf_get_current_task(), 0, BPF_RB_FORCE_WAKEUP);
	return 1;
}

/* Returns what is known of a mutex. While deletions are watched, one that was not known is added without a birth. */
static __always_inline struct lock *known_or_watched_mutex(struct hit *hit, u64 address)
{
	struct lock_key key = { address, hit->thread->image };
	struct lock *known = lookup_lock(&key), first = {};

	if (!known && spend_on_deletes(hit))
		update_lock(&key, &first);
	return known;
}

/* If this thread's latest hold to end was of a lock in this memory, says that the lock ended with it. */
static __always_inline void note_last_hold(struct hit *hit, u64 address, u64 size)
{
	struct hold *released = &hit->thread->released;

	if ((released->lock & ADDRESS_MASK) - address >= size)
		return;
	send_remark(hit, released, FLAG_LAST_HOLD);
	released->lock = 0;
}

/* Forgets a lock of any kind that is being destroyed or made anew, and ends any hold of it. */
static __always_inline void on_destroy(struct hit *hit, u64 address)
{
	struct lock_key key = { address, hit->thread->image };
	struct lock *lock = lookup_lock(&key);
	struct hold *hold;

	if (hit->thread->next_sem == address)
		hit->thread->next_sem = 0;
	note_last_hold(hit, address, 1);
	barrier();
	if (lock && lock->holder && lock->held_in == hit->target->window) {
		turn_into_signal(hit, address, lock);
	} else {
		hold = find_hold(hit->thread, address);
		if (hold)
			release_hold(hit, hold, address, KIND_NONE, 0);
	}
	delete_lock(&key);
}

/* Notes that the next lock at this address is a new one. No call shows when a PyMutex is made. */
static __always_inline void note_vacancy(struct hit *hit, u64 address)
{
	struct lock_key key = { address, hit->thread->image };
	struct lock none = {};

	update_lock(&key, &none);
}

/* Handles operator delete. Whatever is next locked where the object had a mutex is another lock. */
static __always_inline void on_delete(struct hit *hit, u64 object)
{
	struct thread *thread = hit->thread;
	u64 size;

	if (!spend_on_deletes(hit) || !object)
		return;
	size = (read_u64(object - WORD_BYTES) & ~CHUNK_FLAGS) - WORD_BYTES;
	note_last_hold(hit, object, size);
	thread->cursor = object; /* It is kept in a map, where the verifier doesn't track it. */
#pragma nounroll
	for (int i = 0; i < MAX_DELETED_WORDS; i++) {
		struct lock *lock;

		barrier();
		if (thread->cursor + MUTEX_BYTES > object + size)
			break;
		lock = known_lock(hit, thread->cursor);
		if (lock) {
			lock->birth = mix_hash(0, hit->now) | 1;
			lock->born_in = 0; /* The next deletion may go unseen. */
		}
		thread->cursor += WORD_BYTES;
	}
}
