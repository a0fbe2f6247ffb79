/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Checks that the acquires and releases of Python's locks balance, where they are PyMutexes. A build may run a
 * copy of their functions that has no probe. The mutex is then found locked after its release, or free while held.
 */
#pragma once

#include "gilscope.h"
#include "helpers.h"
#include "holds.h"
#include "memory.h"
#include "notes.h"

enum { PYMUTEX_LOCKED = 1, PYMUTEX_HAS_PARKED = 2 };

static __always_inline u32 pymutex_state(u64 address)
{
	u8 bits = 0;

	bpf_probe_read_user(&bits, sizeof(bits), address);
	return bits & (PYMUTEX_LOCKED | PYMUTEX_HAS_PARKED);
}

/* Tells the recorder that holds are being missed, the first time. */
static __always_inline void note_imbalance(struct hit *hit)
{
	if (!hit->target->imbalances++)
		send_note(hit, WHAT_MISSED_HOLD, hit->thread->image, bpf_get_current_task(), 0, BPF_RB_NO_WAKEUP);
}

/* Notices a missed release, as a lock is asked for. */
static __always_inline void check_acquire(struct hit *hit, u64 address)
{
	struct lock *lock = known_lock(hit, address);

	if (!lock)
		return;
	lock->free_in = 0;
	/* Without a GIL, another holder may be letting go at this very moment. */
	if (!lock->holder || (hit->target->free_threaded && lock->holder != hit->thread->tid))
		return;
	if (lock->held_in == hit->target->window && !(pymutex_state(address) & PYMUTEX_LOCKED))
		note_imbalance(hit);
}

/* Notices a missed acquire, as a lock is released. */
static __always_inline void check_release(struct hit *hit, u64 address)
{
	struct lock *lock = known_lock(hit, address);
	u32 state = pymutex_state(address), window = hit->target->window;

	if (!lock)
		lock = add_lock(hit, address, 0);
	if (!lock || lock->signal || !(state & PYMUTEX_LOCKED))
		return;
	if (lock->free_in == window) {
		/* Each thread may have been inside one acquire as the window opened. */
		if (hit->thread->unbalanced_in == window)
			note_imbalance(hit);
		hit->thread->unbalanced_in = window;
	}
	/* A parked thread may have asked before the window opened. */
	lock->free_in = state == PYMUTEX_LOCKED ? window : 0;
}
