/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Wraps glibc's mutexes, conditions, read-write locks, semaphores and one-time initializers. */
#pragma once

#include "gil.h"
#include "hits.h"
#include "real.h"

#define ONCE_DONE 2 /* a bit in a pthread_once_t */

#define WAIT_FOR_MUTEX(mutex) mutex, FUTEX_OP_WAIT | FUTEX_PRIVATE, MUTEX_CONTENDED
#define WAIT_FOR_OTHER(object) object, FUTEX_OP_WAIT_BITSET | FUTEX_PRIVATE, 0

/*
 * The body of a wrapper that asks for a lock. It tries first, so that a wait is sent only if there will be one.
 * `busy` and `timed_out` are results. The arguments after `is_timed` are the real function's.
 */
#define REQUEST_WITH(busy, timed_out, name, try, op, wait, is_timed, lock, ...) \
	struct call *call = CALL_OF(real.name); \
	int result; \
\
	if (!unforked) \
		return REAL(name)(lock, ##__VA_ARGS__); \
	observe(call, op, 0, lock, 0); \
	result = real.try(lock); \
	if (result == busy) { \
		begin_wait(call, wait(lock), is_timed); \
		result = real.name(lock, ##__VA_ARGS__); \
		finish_wait(call, result == timed_out); \
	} \
	return is_timed ? observe_result(call, result) : result
#define REQUEST(...) REQUEST_WITH(EBUSY, ETIMEDOUT, __VA_ARGS__)

/* Defines a wrapper for a function that tries to take a lock, and never waits. */
#define TRY(name, op, type) \
	EXPORTED int name(type *lock) \
	{ \
		struct call *call = CALL_OF(real.name); \
\
		if (!unforked) \
			return REAL(name)(lock); \
		observe(call, op, 0, lock, 0); \
		return observe_result(call, real.name(lock)); \
	}

/* The body of a wrapper that only has to say that its function is called. */
#define ANNOUNCE(name, op, lock, ...) \
	if (unforked) \
		observe(CALL_OF(real.name), op, 0, lock, 0); \
	return REAL(name)(lock, ##__VA_ARGS__)

/* ---- Mutexes. Most calls are to the first two, so each has its own copy of the rules. ---- */

EXPORTED int pthread_mutex_lock(pthread_mutex_t *mutex)
{
	struct call *call = CALL_OF(real.pthread_mutex_lock);
	struct own_thread *me;
	int result;

	if (!unforked)
		return REAL(pthread_mutex_lock)(mutex);
	if (is_in_last_gil(mutex))
		return real.pthread_mutex_trylock(mutex) ? wait_for_gil_mutex(mutex) : 0;
	if (watches(OP_MUTEX_LOCK) && (me = enter(call, mutex))) {
		handle(me, OP_MUTEX_LOCK, 0, (u64)mutex);
		leave(me);
	}
	result = real.pthread_mutex_trylock(mutex);
	if (result != EBUSY)
		return result;
	begin_wait(call, WAIT_FOR_MUTEX(mutex), 0);
	result = real.pthread_mutex_lock(mutex);
	finish_wait(call, 0);
	return result;
}

EXPORTED int pthread_mutex_unlock(pthread_mutex_t *mutex)
{
	struct own_thread *me;

	if (watches(OP_MUTEX_UNLOCK) && !is_in_last_gil(mutex) && (me = enter(CALL_OF(real.pthread_mutex_unlock), mutex))) {
		handle(me, OP_MUTEX_UNLOCK, 0, (u64)mutex);
		leave(me);
	}
	return REAL(pthread_mutex_unlock)(mutex);
}

TRY(pthread_mutex_trylock, OP_MUTEX_TRY, pthread_mutex_t)

EXPORTED int pthread_mutex_timedlock(pthread_mutex_t *mutex, const struct timespec *until)
{
	REQUEST(pthread_mutex_timedlock, pthread_mutex_trylock, OP_MUTEX_TRY, WAIT_FOR_MUTEX, 1, mutex, until);
}

EXPORTED int pthread_mutex_clocklock(pthread_mutex_t *mutex, clockid_t clock, const struct timespec *until)
{
	REQUEST(pthread_mutex_clocklock, pthread_mutex_trylock, OP_MUTEX_TRY, WAIT_FOR_MUTEX, 1, mutex, clock, until);
}

EXPORTED int pthread_mutex_init(pthread_mutex_t *mutex, const pthread_mutexattr_t *attributes)
{
	ANNOUNCE(pthread_mutex_init, OP_INIT, mutex, attributes);
}

EXPORTED int pthread_mutex_destroy(pthread_mutex_t *mutex)
{
	ANNOUNCE(pthread_mutex_destroy, OP_DESTROY, mutex);
}

/* ---- Conditions ---- */

/* Returns whether the thread has a mutex that it was not seen to take. Its release won't be seen either. */
static __always_inline int was_taken_unseen(pthread_mutex_t *mutex)
{
	struct own_thread *me = self;

	return process.bypass && has_self(me) && !me->busy_at && !find_hold(&me->thread, (u64)mutex) &&
	       !(me->thread.cond && (me->thread.wanted.lock & ADDRESS_MASK) == (u64)mutex);
}

#define WAIT_ON_CONDITION(timed_out, name, is_timed, ...) \
	struct call *call = CALL_OF(real.name); \
	int result, is_gil = is_in_last_gil(cond); \
	s64 began; \
\
	if (!unforked) \
		return REAL(name)(cond, mutex, ##__VA_ARGS__); \
	if (!is_gil && !was_taken_unseen(mutex)) \
		observe(call, OP_COND_WAIT, 0, cond, (u64)mutex); \
	begin_wait(call, WAIT_FOR_OTHER(cond), is_timed); \
	began = is_gil ? clock_now() : 0; \
	result = real.name(cond, mutex, ##__VA_ARGS__); \
	finish_wait(call, result == timed_out); \
	if (is_gil && is_timed) \
		end_poll(call, began); \
	return result

EXPORTED int pthread_cond_wait(pthread_cond_t *cond, pthread_mutex_t *mutex)
{
	WAIT_ON_CONDITION(ETIMEDOUT, pthread_cond_wait, 0);
}

EXPORTED int pthread_cond_timedwait(pthread_cond_t *cond, pthread_mutex_t *mutex, const struct timespec *until)
{
	WAIT_ON_CONDITION(ETIMEDOUT, pthread_cond_timedwait, 1, until);
}

EXPORTED int pthread_cond_clockwait(pthread_cond_t *cond, pthread_mutex_t *mutex, clockid_t clock,
				    const struct timespec *until)
{
	WAIT_ON_CONDITION(ETIMEDOUT, pthread_cond_clockwait, 1, clock, until);
}

/* ---- Read-write locks ---- */

/* Defines the wrappers for one side: `side` is rd or wr. */
#define RWLOCK_SIDE(side, op, try_op) \
	TRY(pthread_rwlock_try##side##lock, try_op, pthread_rwlock_t) \
	EXPORTED int pthread_rwlock_##side##lock(pthread_rwlock_t *lock) \
	{ \
		REQUEST(pthread_rwlock_##side##lock, pthread_rwlock_try##side##lock, op, WAIT_FOR_OTHER, 0, lock); \
	} \
	EXPORTED int pthread_rwlock_timed##side##lock(pthread_rwlock_t *lock, const struct timespec *until) \
	{ \
		REQUEST(pthread_rwlock_timed##side##lock, pthread_rwlock_try##side##lock, try_op, WAIT_FOR_OTHER, 1, lock, \
			until); \
	} \
	EXPORTED int pthread_rwlock_clock##side##lock(pthread_rwlock_t *lock, clockid_t clock, const struct timespec *until) \
	{ \
		REQUEST(pthread_rwlock_clock##side##lock, pthread_rwlock_try##side##lock, try_op, WAIT_FOR_OTHER, 1, lock, \
			clock, until); \
	}

RWLOCK_SIDE(rd, OP_RW_READ, OP_RW_TRY_READ)
RWLOCK_SIDE(wr, OP_RW_WRITE, OP_RW_TRY_WRITE)

EXPORTED int pthread_rwlock_unlock(pthread_rwlock_t *lock)
{
	ANNOUNCE(pthread_rwlock_unlock, OP_RW_UNLOCK, lock);
}

EXPORTED int pthread_rwlock_init(pthread_rwlock_t *lock, const pthread_rwlockattr_t *attributes)
{
	ANNOUNCE(pthread_rwlock_init, OP_INIT, lock, attributes);
}

EXPORTED int pthread_rwlock_destroy(pthread_rwlock_t *lock)
{
	ANNOUNCE(pthread_rwlock_destroy, OP_DESTROY, lock);
}

/* ---- Semaphores. A wait is a cancellation point, so it is not tried first. Its value says if it will block. ---- */

#define WAIT_ON_SEMAPHORE(name, op, hint, ...) \
	struct call *call = CALL_OF(real.name); \
	u32 futex_op = FUTEX_OP_WAIT_BITSET | FUTEX_REALTIME; \
	int result; \
\
	if (!unforked) \
		return REAL(name)(semaphore, ##__VA_ARGS__); \
	observe(call, op, hint, semaphore, 0); \
	if (!*(u32 *)((u8 *)semaphore + SEM_SHARED_OFFSET)) \
		futex_op |= FUTEX_PRIVATE; \
	if (!__atomic_load_n((u32 *)semaphore, __ATOMIC_RELAXED)) \
		begin_wait(call, semaphore, futex_op, 0, hint == HINT_TIMEOUT); \
	result = real.name(semaphore, ##__VA_ARGS__); \
	finish_wait(call, result && errno == ETIMEDOUT); \
	return observe_result(call, result)

EXPORTED int sem_wait(sem_t *semaphore)
{
	WAIT_ON_SEMAPHORE(sem_wait, OP_SEM_WAIT, 0);
}

EXPORTED int sem_timedwait(sem_t *semaphore, const struct timespec *until)
{
	WAIT_ON_SEMAPHORE(sem_timedwait, OP_SEM_TRY, HINT_TIMEOUT, until);
}

EXPORTED int sem_clockwait(sem_t *semaphore, clockid_t clock, const struct timespec *until)
{
	WAIT_ON_SEMAPHORE(sem_clockwait, OP_SEM_TRY, HINT_TIMEOUT, clock, until);
}

EXPORTED int sem_trywait(sem_t *semaphore)
{
	int result = REAL(sem_trywait)(semaphore);
	struct own_thread *me;

	if (!result && watches(OP_SEM_TRIED) && (me = enter(CALL_OF(real.sem_trywait), semaphore))) {
		handle_any(me, OP_SEM_TRIED, HINT_SUCCEEDED, (u64)semaphore);
		leave(me);
	}
	return result;
}

EXPORTED int sem_post(sem_t *semaphore)
{
	ANNOUNCE(sem_post, OP_SEM_POST, semaphore);
}

EXPORTED int sem_init(sem_t *semaphore, int is_shared, unsigned value)
{
	ANNOUNCE(sem_init, OP_INIT, semaphore, is_shared, value);
}

EXPORTED int sem_destroy(sem_t *semaphore)
{
	ANNOUNCE(sem_destroy, OP_DESTROY, semaphore);
}

/* ---- One-time initializers ---- */

/* Returns whether the initializer has yet to finish. If so, end_once() must follow the real function. */
static __always_inline int begin_once(struct call *call, pthread_once_t *once)
{
	if (!unforked || load_acquire(*once) & ONCE_DONE)
		return 0;
	observe(call, OP_ONCE, 0, once, 0);
	if (load_acquire(*once) & ONCE_IN_PROGRESS)
		begin_wait(call, once, FUTEX_OP_WAIT | FUTEX_PRIVATE, ONCE_IN_PROGRESS, 0);
	return 1;
}

static __always_inline void end_once(struct call *call)
{
	finish_wait(call, 0);
	observe(call, OP_ONCE_DONE, 0, 0, 0);
}

EXPORTED int pthread_once(pthread_once_t *once, void (*initialize)(void))
{
	struct call *call = CALL_OF(real.pthread_once);
	int result;

	if (!begin_once(call, once))
		return REAL(pthread_once)(once, initialize);
	result = real.pthread_once(once, initialize);
	end_once(call);
	return result;
}
