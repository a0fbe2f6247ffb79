/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Python's locks, which are semaphores or PyMutexes. They record no owner and any thread may release
 * one, so the `locks` map says who holds each, and whether it has turned out to be a signal.
 */
#pragma once

#define SEM_SHARED 8 /* the `private` field, which is 0 in a private semaphore */
#define OWN_STACK 2048 /* how near the stack pointer the parking lot's semaphore lies */

INLINE struct lock *python_lock(struct here *here, u64 address)
{
	struct lock *lock = known_lock(here, address);

	if (!lock)
		return new_lock(here, address);
	if (lock->held_in != here->target->window)
		lock->holder = 0;
	return lock;
}

/* Ends the hold of whichever thread has it, and treats the lock as a signal from now on. */
INLINE void turn_into_signal(struct here *here, u64 address, struct lock *lock)
{
	emit(here, TYPE_RELEASE, lock->kind, tagged(address, lock), FLAG_SIGNAL);
	lock->holder = 0;
	lock->signal = 1;
	here->target->handovers++;
}

INLINE void request_python_lock(struct here *here, u32 op, u32 kind, u64 address, u32 flags)
{
	struct lock *lock = kind == KIND_IDLE ? 0 : python_lock(here, address);
	struct step *step = plan_attempt(here, op, kind, address, flags);

	step->todo |= TODO_DEEP;
	if (lock && lock->holder == here->thread->tid) {
		step->todo &= ~TODO_ORDER;
		/* SimpleQueue waits this way. With a Lock, it may as well be a deadlock. */
		if (kind == KIND_PY_THREAD && !(flags & FLAG_TRY))
			turn_into_signal(here, address, lock);
	}
	if (!lock || lock->signal) {
		step->request.kind = KIND_IDLE;
		step->todo = TODO_WANT;
	}
	identify(here, &step->request, lock);
}

/* The request in `step` has succeeded. */
INLINE void took_python_lock(struct here *here, struct step *step)
{
	u64 address = step->request.lock & ADDRESS_MASK;
	struct lock *lock = step->request.kind == KIND_IDLE ? 0 : python_lock(here, address);

	if (lock && lock->holder)
		turn_into_signal(here, address, lock);
	if (!lock || lock->signal) {
		step->todo = TODO_NAME;
		return;
	}
	lock->holder = here->thread->tid;
	lock->held_in = here->target->window;
	lock->kind = step->request.kind;
	if (address == here->thread->intent)
		lock->object = here->thread->intent_object;
}

INLINE void release_python_lock(struct here *here, u64 address)
{
	struct lock *lock = known_lock(here, address);

	if (!lock || !lock->holder || lock->held_in != here->target->window)
		return;
	if (lock->holder != here->thread->tid) {
		turn_into_signal(here, address, lock);
		return;
	}
	lock->holder = 0;
	release(here, find_hold(here->thread, address), address, lock->kind, 0);
}

INLINE void on_destroy(struct here *here, u64 address)
{
	struct lock_key key = { address, here->thread->image };
	struct lock *lock = find_lock(&key);

	if (here->thread->intent == address)
		here->thread->intent = 0;
	if (!lock)
		return;
	if (lock->holder && lock->held_in == here->target->window)
		turn_into_signal(here, address, lock);
	delete_lock(&key);
}

/* ---- Semaphores ---- */

INLINE void on_semaphore(struct here *here, u32 op, u64 address)
{
	struct thread *thread = here->thread;
	u32 kind = KIND_PY_THREAD, flags = op == OP_SEM_WAIT ? 0 : FLAG_TRY;

	if (here->target->parking_lot && address - thread->step.sp < OWN_STACK)
		return;
	if (address == thread->intent) {
		kind = thread->intent_kind;
		flags = thread->intent_flags;
	} else if (user32(address + SEM_SHARED) || user32(address) > 1) {
		kind = KIND_IDLE;
	}
	request_python_lock(here, op, kind, address, flags);
}

/* ---- Lock and RLock ---- */

/* To 3.11 an int's size is negative. From 3.12 the low two bits of the same word are 2. */
INLINE int is_negative_int(struct here *here, u64 object)
{
	u64 word = user64(object + here->target->layout.var_size);

	return word == -1ULL || (word & ~4ULL) == (1 << 3 | 2);
}

/* Whether acquire()'s arguments let it wait for ever. With keywords, assume not. */
INLINE int blocks(struct here *here, u32 hint, u64 args, u64 second, u64 third)
{
	struct layout *layout = &here->target->layout;
	u64 count = second, keywords = third;

	if (hint & HINT_NO_ARGUMENTS)
		return 1;
	if (!(hint & HINT_FASTCALL)) {
		count = user64(args + layout->var_size);
		keywords = second;
		args += layout->tuple_items;
	}
	if (keywords || count > 2)
		return 0;
	if (count && user64(args) != here->target->true_address)
		return 0;
	return count < 2 || is_negative_int(here, user64(args + 8));
}

INLINE int owns_rlock(struct here *here, u64 self)
{
	struct layout *layout = &here->target->layout;

	return user64(self + layout->rlock_owner) == pthread_self(here) &&
	       (layout->rlock_mutex >= 0 || user64(self + layout->rlock_count));
}

INLINE void on_acquire(struct here *here, u32 op, u64 self, u32 flags)
{
	struct layout *layout = &here->target->layout;
	struct thread *thread = here->thread;
	s32 semaphore = layout->lock_semaphore, mutex = layout->lock_mutex;
	u32 kind = KIND_PY_LOCK;

	if (op == OP_RLOCK_ACQUIRE) {
		if (owns_rlock(here, self)) {
			thread->wanted_sp = 0;
			return;
		}
		kind = KIND_PY_RLOCK;
		semaphore = layout->rlock_semaphore;
		mutex = layout->rlock_mutex;
	} else if (in_threading_wait(here)) {
		kind = KIND_IDLE;
	}
	if (mutex >= 0) {
		request_python_lock(here, op, kind, self + mutex, flags);
		return;
	}
	thread->intent_object = self + semaphore;
	thread->intent = user64(self + semaphore);
	thread->intent_kind = kind;
	thread->intent_flags = flags;
}

/* ---- Results, of native attempts too ---- */

INLINE void on_result(struct here *here, u32 hint, u64 result, u64 argument)
{
	struct thread *thread = here->thread;
	struct step *step = &thread->step;
	int success;

	if (thread->wanted_sp != step->entry_sp)
		return;
	thread->wanted_sp = 0;
	switch (thread->wanted_op) {
	case OP_LOCK_ACQUIRE:
	case OP_RLOCK_ACQUIRE:
		if (hint & HINT_IN_ARGUMENT)
			success = argument != 0;
		else /* One that blocks fails only by an exception. _acquire_restore returns None. */
			success = thread->wanted.flags & FLAG_TRY ? result == here->target->true_address : result != 0;
		break;
	case OP_GUARD_ACQUIRE: /* 0 if another thread has run the initializer meanwhile */
	case OP_PYTHREAD_ACQUIRE:
		success = (u32)result == 1;
		break;
	default:
		success = (u32)result == 0;
	}
	if (!success)
		return;
	plan(here, TYPE_ACQUIRE, KIND_NONE, 0, 0, TODO_EMIT | TODO_HOLD);
	step->request = thread->wanted;
	step->request.since = here->now;
	FORGET();
	if (step->request.kind != KIND_MUTEX && step->request.kind != KIND_RWLOCK && step->request.kind != KIND_GUARD)
		took_python_lock(here, step);
}
