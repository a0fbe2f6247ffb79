/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Wraps the locks of C11's <threads.h>. They are pthread locks, which glibc takes without the public functions.
 *
 * These wrappers are not exported, since before glibc 2.28 a library may have its own functions of these names.
 * bindings.h puts them in glibc's table of symbols.
 */
#pragma once

#include "hits.h"
#include "locks.h"
#include "real.h"

enum { C11_BUSY = 1, C11_TIMED_OUT = 4 };

static int wrap_mtx_lock(pthread_mutex_t *mutex)
{
	REQUEST_WITH(C11_BUSY, C11_TIMED_OUT, mtx_lock, mtx_trylock, OP_MUTEX_LOCK, WAIT_FOR_MUTEX, 0, mutex);
}

static int wrap_mtx_timedlock(pthread_mutex_t *mutex, const struct timespec *until)
{
	REQUEST_WITH(C11_BUSY, C11_TIMED_OUT, mtx_timedlock, mtx_trylock, OP_MUTEX_TRY, WAIT_FOR_MUTEX, 1, mutex, until);
}

static int wrap_mtx_trylock(pthread_mutex_t *mutex)
{
	struct call *call = CALL_OF(real.mtx_trylock);

	observe(call, OP_MUTEX_TRY, 0, mutex, 0);
	return observe_result(call, real.mtx_trylock(mutex));
}

static int wrap_mtx_unlock(pthread_mutex_t *mutex)
{
	ANNOUNCE(mtx_unlock, OP_MUTEX_UNLOCK, mutex);
}

static int wrap_mtx_init(pthread_mutex_t *mutex, int type)
{
	ANNOUNCE(mtx_init, OP_INIT, mutex, type);
}

static void wrap_mtx_destroy(pthread_mutex_t *mutex)
{
	ANNOUNCE(mtx_destroy, OP_DESTROY, mutex);
}

static int wrap_cnd_wait(pthread_cond_t *cond, pthread_mutex_t *mutex)
{
	WAIT_ON_CONDITION(C11_TIMED_OUT, cnd_wait, 0);
}

static int wrap_cnd_timedwait(pthread_cond_t *cond, pthread_mutex_t *mutex, const struct timespec *until)
{
	WAIT_ON_CONDITION(C11_TIMED_OUT, cnd_timedwait, 1, until);
}

static void wrap_call_once(pthread_once_t *once, void (*initialize)(void))
{
	struct call *call = CALL_OF(real.call_once);
	int is_first = begin_once(call, once);

	real.call_once(once, initialize);
	if (is_first)
		end_once(call);
}
