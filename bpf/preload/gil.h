/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Follows the GIL, through the conditions that it signals, and says when a waiter had no CPU. */
#pragma once

#include "delays.h"
#include "frames.h"
#include "hits.h"
#include "state.h"

#include "../gil.h"

/* Returns whether `address` is that of a mutex or a condition in the GIL that this thread used last. */
static __always_inline int is_in_last_gil(const void *address)
{
	struct own_thread *me = self;

	return has_self(me) && (u64)address - me->thread.last_gil < GIL_END_OFFSET;
}

/* Locks a mutex of the GIL that is taken. */
static NOT_INLINED int wait_for_gil_mutex(pthread_mutex_t *mutex)
{
	s64 began = clock_now();
	int result = real.pthread_mutex_lock(mutex);

	self->held_up_ns += clock_now() - began;
	return result;
}

static NOT_INLINED void observe_cond_signal(struct call *call, pthread_cond_t *cond)
{
	struct own_thread *me = enter(call, cond);

	if (!me)
		return;
	if (me->thread.order.gil.lock && (u64)cond == cond_of(&me->hit, me->thread.last_gil)) {
		leave_python(me);
		if (me->hit.now - me->thread.order.gil.since > LONG_HOLD_NS)
			end_long_hold(me);
		me->blocked_ns = 0;
	}
	handle(me, OP_COND_SIGNAL, 0, (u64)cond);
	if (me->thread.order.gil.lock && me->hit.now - me->usage.time > USAGE_PERIOD_NS)
		me->usage = read_usage(me->hit.now);
	leave(me);
}

/* Runs when a poll for the GIL has ended. If that is after its timeout, the waiter had no CPU with which to ask. */
static NOT_INLINED void end_poll(struct call *call, s64 began)
{
	s64 late_ns = clock_now() - began - process.target.switch_interval * 1000;
	struct own_thread *me;

	if (late_ns > USAGE_PERIOD_NS && (me = enter(call, 0))) {
		emit_ready(&me->hit, late_ns, 0);
		me->late_ns += late_ns;
		leave(me);
	}
}

EXPORTED int pthread_cond_signal(pthread_cond_t *cond)
{
	struct own_thread *me = self;
	int result;

	if (unforked && (is_in_last_gil(cond) || is_within(process.python_code, (u64)__builtin_return_address(0), 1)))
		observe_cond_signal(CALL_OF(real.pthread_cond_signal), cond);
	result = REAL(pthread_cond_signal)(cond); /* It may wait for those whom it woke last time. */
	if (is_in_last_gil(cond) && has_self(me) && me->thread.order.gil.lock)
		me->held_up_ns = clock_now() - me->thread.order.gil.since;
	return result;
}
