/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Handles Python's locks, which are semaphores or PyMutexes. They record no owner, and any thread may release
 * one. So the `locks` map says who holds each, and whether it has turned out to be a signal: a lock that one
 * thread takes and another releases, to wake a waiter.
 */
#pragma once

#include "balance.h"
#include "events.h"
#include "gilscope.h"
#include "glibc.h"
#include "helpers.h"
#include "holds.h"
#include "maps.h"
#include "memory.h"
#include "plan.h"
#include "python.h"

/* A thread that waits for a PyMutex sleeps on a semaphore that is at most this far above its stack pointer. */
#define PARKING_DISTANCE_BYTES 2048

/* Returns the map's entry for a Python lock, and adds one if needed. A holder from an earlier window is cleared. */
static __always_inline struct lock *get_python_lock(struct hit *hit, u64 address)
{
	struct lock *lock = known_lock(hit, address);

	if (!has_birth(lock))
		return add_lock(hit, address, lock != 0); /* An entry without a birth is what an earlier lock left. */
	if (lock->held_in != hit->target->window)
		lock->holder = 0;
	return lock;
}

/* Ends the hold of whichever thread has the lock, and treats the lock as a signal from now on. */
static __always_inline void turn_into_signal(struct hit *hit, u64 address, struct lock *lock)
{
	emit_event(hit, TYPE_RELEASE, lock->kind ?: KIND_PY_THREAD, tagged_address(address, lock), FLAG_SIGNAL);
	lock->holder = 0;
	lock->signal = 1;
	hit->target->handovers++;
}

/*
 * Plans a request for a Python lock. A request for a signal is only remembered, so that its waits count as idle.
 * `timed` says that it waits, but not for ever.
 */
static __always_inline void request_python_lock(struct hit *hit, u32 op, u32 kind, u64 address, u32 flags, int timed)
{
	struct lock *lock = kind == KIND_IDLE ? 0 : get_python_lock(hit, address);
	struct step *step = plan_attempt(hit, op, kind, address, flags);

	step->actions |= DO_DEEP_SITE;
	if (lock && lock->holder == hit->thread->tid) {
		step->actions &= ~DO_ORDER;
		/* SimpleQueue waits by asking for a lock that it holds. On a Lock, that could be a deadlock. */
		if (kind == KIND_PY_THREAD && !(flags & FLAG_TRY))
			turn_into_signal(hit, address, lock);
	}
	/* A watchdog outside Python, such as faulthandler's, sleeps on a lock until its time is up. */
	if (timed && lock && kind == KIND_PY_THREAD && !bound_tstate(hit))
		turn_into_signal(hit, address, lock);
	barrier();
	if (!lock || lock->signal) {
		step->request.kind = KIND_IDLE;
		step->actions = DO_REMEMBER | DO_ATTEMPT;
	}
	set_birth(hit, &step->request, lock);
}

/* Records that the request in `step` has succeeded. If the lock is a signal, the step's event is cancelled. */
static __always_inline void took_python_lock(struct hit *hit, struct step *step)
{
	u64 address = step->request.lock & ADDRESS_MASK;
	struct lock *lock = step->request.kind == KIND_IDLE ? 0 : get_python_lock(hit, address);

	if (lock && lock->holder)
		turn_into_signal(hit, address, lock);
	if (!lock || lock->signal) {
		step->actions = DO_NAME;
		return;
	}
	lock->free_in = 0;
	lock->holder = hit->thread->tid;
	lock->held_in = hit->target->window;
	lock->kind = step->request.kind;
	if (address == hit->thread->next_sem)
		lock->object = hit->thread->next_sem_field;
}

/* Handles the release of a Python lock, by its holder or by any other thread. */
static __always_inline void release_python_lock(struct hit *hit, u64 address)
{
	struct lock *lock = known_lock(hit, address);
	struct hold *hold = find_hold(hit->thread, address);
	u32 kind = 0;

	if (lock && lock->holder && lock->held_in == hit->target->window) {
		if (lock->holder != hit->thread->tid) {
			turn_into_signal(hit, address, lock);
			return;
		}
		lock->holder = 0;
		kind = lock->kind;
	} else if (!hold) {
		/* The map may have forgotten a lock whose hold was set aside. If so, the recorder supplies its kind. */
		if (hit->thread->aside_holds)
			emit_event_for(hit, hit->thread->tid, TYPE_RELEASE, KIND_NONE, address, 0, UNLISTED_RELEASE,
				       gil_flag(hit->thread));
		return;
	} else if (lock && lock->birth == hold->birth) {
		return;
	}
	/* A hold must end even if the map has forgotten its lock, or it would be part of every later order. */
	release_hold(hit, hold, address, kind, 0);
}

/* ---- Semaphores ---- */

/* Handles a wait or a try on a semaphore. One that is shared between processes, or counts above 1, is no lock. */
static __always_inline void on_semaphore(struct hit *hit, u32 op, u32 hint, u64 address)
{
	struct thread *thread = hit->thread;
	u32 kind = KIND_PY_THREAD, flags = op == OP_SEM_WAIT ? 0 : FLAG_TRY;

	if (hit->target->parking_lot && address - thread->step.sp < PARKING_DISTANCE_BYTES)
		return;
	if (address == thread->next_sem) {
		kind = thread->next_sem_kind;
		flags = thread->next_sem_flags;
	} else if (read_u32(address + SEM_SHARED_OFFSET) || read_u32(address) > 1) {
		kind = KIND_IDLE;
	}
	request_python_lock(hit, op, kind, address, flags, hint & HINT_TIMEOUT);
}

/* ---- Lock and RLock ---- */

/* From 3.12, the word that was an int's size holds its number of digits, a flag and its sign. */
#define INT_DIGITS_SHIFT 3
#define INT_FLAG_BIT 4ULL
#define INT_SIGN_NEGATIVE 2

/* Returns whether an object is a negative int of one digit. Up to 3.11, such an int has the size -1. */
static __always_inline int is_negative_int(struct hit *hit, u64 object)
{
	u64 word = read_u64(object + hit->target->layout.var_size);

	return word == -1ULL || (word & ~INT_FLAG_BIT) == (1 << INT_DIGITS_SHIFT | INT_SIGN_NEGATIVE);
}

/* Returns whether an object is True, or another positive int of one digit. */
static __always_inline int is_positive_int(struct hit *hit, u64 object)
{
	u64 size = object + hit->target->layout.var_size, word;

	if (object == hit->target->true_address)
		return 1;
	word = read_u64(size);
	/* The word 1 means one digit up to 3.11, and zero from 3.12. The digit tells them apart. */
	return (word == 1 || (word & ~INT_FLAG_BIT) == 1 << INT_DIGITS_SHIFT) && read_u32(size + WORD_BYTES);
}

/* Returns whether one keyword argument of acquire() lets it wait for ever. */
static __always_inline int keyword_blocks(struct hit *hit, u64 name, u64 value)
{
	if (ascii_word(&hit->target->layout, name) == WORD("blocking"))
		return is_positive_int(hit, value);
	return is_negative_int(hit, value);
}

/*
 * Returns whether the arguments of acquire(blocking, timeout) let it wait for ever. `args`, `second` and `third`
 * are the C function's arguments after `self`: an array, a count and a tuple of names, or a tuple and a dict.
 */
static __always_inline int acquire_blocks(struct hit *hit, u32 hint, u64 args, u64 second, u64 third)
{
	struct layout *layout = &hit->target->layout;
	u64 count = second, keywords = third, named, names, values, stride = WORD_BYTES;

	if (hint & HINT_NO_ARGUMENTS)
		return 1;
	if (!(hint & HINT_FASTCALL)) {
		count = read_u64(args + layout->var_size);
		keywords = second;
		args += layout->tuple_items;
	}
	if (count > 2 || (count && !is_positive_int(hit, read_u64(args))))
		return 0;
	if (count == 2)
		return is_negative_int(hit, read_u64(args + WORD_BYTES));
	/* A dict has its length where a tuple does. */
	named = keywords ? read_u64(keywords + layout->var_size) : 0;
	if (!named)
		return 1;
	if (hint & HINT_FASTCALL) {
		names = keywords + layout->tuple_items;
		values = args + WORD_BYTES * count;
	} else {
		names = first_dict_key(layout, read_u64(keywords + layout->dict_keys));
		values = names + WORD_BYTES;
		stride = dict_entry_bytes(layout);
	}
	if (!keyword_blocks(hit, read_u64(names), read_u64(values)))
		return 0;
	return named == 1 || keyword_blocks(hit, read_u64(names + stride), read_u64(values + stride));
}

/* Returns the address of the semaphore or the PyMutex of the Lock or RLock object `self`. */
static __always_inline u64 lock_inside(struct layout *layout, u64 self, int is_rlock)
{
	s32 mutex = is_rlock ? layout->rlock_mutex : layout->lock_mutex;

	return mutex >= 0 ? self + mutex : read_u64(self + (is_rlock ? layout->rlock_semaphore : layout->lock_semaphore));
}

/* Returns whether this thread owns the RLock object `self`. */
static __always_inline int owns_rlock(struct hit *hit, u64 self)
{
	struct layout *layout = &hit->target->layout;

	return read_u64(self + layout->rlock_owner) == own_pthread(hit) &&
	       (layout->rlock_mutex >= 0 || read_u64(self + layout->rlock_count));
}

/*
 * Handles the acquire method of a Lock or an RLock. Where that wraps a semaphore, this only notes what is
 * about to be tried, and the probe on the semaphore makes the request.
 */
static __always_inline void on_acquire(struct hit *hit, u32 op, u64 self, u32 flags)
{
	struct layout *layout = &hit->target->layout;
	struct thread *thread = hit->thread;
	s32 semaphore = layout->lock_semaphore, mutex = layout->lock_mutex;
	u32 kind = KIND_PY_LOCK;

	if (op == OP_RLOCK_ACQUIRE) {
		if (owns_rlock(hit, self)) {
			thread->wanted_sp = 0;
			return;
		}
		kind = KIND_PY_RLOCK;
		semaphore = layout->rlock_semaphore;
		mutex = layout->rlock_mutex;
	} else if (in_threading_wait(hit)) {
		kind = KIND_IDLE;
	}
	if (mutex >= 0) {
		check_acquire(hit, self + mutex);
		barrier();
		request_python_lock(hit, op, kind, self + mutex, flags, 0);
		return;
	}
	thread->next_sem_field = self + semaphore;
	thread->next_sem = read_u64(self + semaphore);
	thread->next_sem_kind = kind;
	thread->next_sem_flags = flags;
}
