/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Handles glibc's mutexes, condition waits and read-write locks. */
#pragma once

#include "events.h"
#include "gil.h"
#include "gilscope.h"
#include "glibc.h"
#include "helpers.h"
#include "holds.h"
#include "lifetimes.h"
#include "memory.h"
#include "plan.h"

#define GUARD_CALL_BYTES 512 /* __cxa_guard_acquire and its helpers use less stack than this. */

/* Returns whether the hit is inside __cxa_guard_acquire. libc++abi builds its guards on a mutex and a condition. */
static __always_inline int inside_guard(struct thread *thread)
{
	return thread->wanted_op == OP_GUARD_ACQUIRE && thread->wanted_sp - thread->step.entry_sp < GUARD_CALL_BYTES;
}

/* Handles a lock or a try of a mutex. The GIL's mutexes are ignored, and so is a relock that can't block. */
static __always_inline void on_mutex_lock(struct hit *hit, u32 op, u64 address)
{
	struct mutex_state mutex;
	struct step *step;

	if (inside_gil(hit, address) || recognize_gil(hit, address - GIL_MUTEX_OFFSET) || inside_guard(hit->thread))
		return;
	if (bpf_probe_read_user(&mutex, sizeof(mutex), address))
		mutex.kind = 0; /* Nothing has touched its page yet, so it is all zeros. */
	mutex.kind &= MUTEX_TYPE_MASK;
	if (mutex.owner == hit->thread->ns_tid && (mutex.kind == MUTEX_RECURSIVE || mutex.kind == MUTEX_ERRORCHECK))
		return;
	if (op == OP_MUTEX_LOCK)
		step = plan_acquire(hit, KIND_MUTEX, address, 0);
	else
		step = plan_attempt(hit, op, KIND_MUTEX, address, FLAG_TRY);
	step->request.recursive = mutex.kind == MUTEX_RECURSIVE;
	set_birth(hit, &step->request, known_or_watched_mutex(hit, address));
}

/* Handles pthread_mutex_unlock. A recursive mutex is released only by its outermost unlock. */
static __always_inline void on_mutex_unlock(struct hit *hit, u64 address)
{
	struct hold *hold;
	struct mutex_state mutex;

	if (inside_gil(hit, address)) {
		on_gil_unlock(hit, address);
		return;
	}
	hold = find_hold(hit->thread, address);
	if (hold && !hold->recursive) {
		release_hold(hit, hold, address, KIND_MUTEX, 0);
		return;
	}
	if (inside_guard(hit->thread))
		return;
	bpf_probe_read_user(&mutex, sizeof(mutex), address);
	mutex.kind &= MUTEX_TYPE_MASK;
	if (mutex.owner == hit->thread->ns_tid) {
		if (mutex.kind != MUTEX_RECURSIVE || mutex.count <= 1)
			release_hold(hit, hold, address, KIND_MUTEX, 0);
	} else if (mutex.owner && mutex.kind != MUTEX_RECURSIVE && mutex.kind != MUTEX_ERRORCHECK) {
		/* glibc lets any thread unlock a plain mutex. */
		emit_event(hit, TYPE_RELEASE, KIND_MUTEX, tagged_address(address, known_lock(hit, address)),
			   FLAG_SIGNAL);
		hit->target->handovers++;
	}
}

/*
 * Handles a condition wait, which unlocks and relocks its mutex without calling the public functions. It
 * always returns with the mutex, and starts to take it back when its futex wait ends.
 */
static __always_inline void on_cond_wait(struct hit *hit, u64 cond, u64 address)
{
	struct thread *thread = hit->thread;
	struct hold *hold;
	struct step *step;

	if (inside_gil(hit, address) || recognize_gil(hit, address - GIL_MUTEX_OFFSET) || inside_guard(hit->thread))
		return;
	hold = find_hold(thread, address);
	step = plan_step(hit, TYPE_ACQUIRE, KIND_MUTEX, address, FLAG_PENDING | FLAG_CONDITION,
			 DO_SITE | DO_ORDER | DO_REMEMBER);
	step->request.recursive = 1; /* It may be, so its unlock will have to check. */
	set_birth(hit, &step->request, known_lock(hit, address));
	release_hold(hit, hold, address, KIND_MUTEX, FLAG_CONDITION);
	thread->wanted_sp = 0;
	thread->cond = cond;
	thread->relocking = 0;
}

/* Records that a condition wait has woken, and is asking for its mutex again. */
static __always_inline void start_relock(struct hit *hit)
{
	struct thread *thread = hit->thread;

	thread->relocking = 1;
	thread->wanted.since = hit->now;
	emit_event_for(hit, thread->tid, TYPE_ACQUIRE, KIND_MUTEX, thread->wanted.lock, thread->wanted.site, 0,
		       thread->wanted.flags);
}

/* Gives the mutex back to a thread that was in a condition wait. By its next uprobe, that wait has returned. */
static __always_inline void finish_relock(struct hit *hit)
{
	struct thread *thread = hit->thread;

	if (!thread->cond)
		return;
	if (!thread->relocking)
		start_relock(hit);
	thread->cond = 0;
	push_hold(hit, &thread->wanted);
}

/* Handles a lock or a try of a read-write lock. */
static __always_inline void on_rwlock(struct hit *hit, u32 op, u64 address)
{
	u32 shared = op == OP_RW_READ || op == OP_RW_TRY_READ ? FLAG_SHARED : 0;
	struct step *step;

	/* A thread that already has the write lock gets EDEADLK, and does not block. */
	if (read_u32(address + RWLOCK_WRITER_OFFSET) == hit->thread->ns_tid)
		return;
	if (op == OP_RW_READ || op == OP_RW_WRITE)
		step = plan_acquire(hit, KIND_RWLOCK, address, shared);
	else
		step = plan_attempt(hit, op, KIND_RWLOCK, address, shared | FLAG_TRY);
	set_birth(hit, &step->request, known_lock(hit, address));
}
