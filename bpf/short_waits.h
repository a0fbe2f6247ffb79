/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Under a limit on overhead, only sums most of a busy process's short waits for the GIL.
 *
 * The first waits of each period are recorded as usual, and show where the others were. Only the GIL's waits can be
 * left out safely: its waiters wake at each switch interval, so one that turns out long is still recorded in time.
 */
#pragma once

#include "events.h"
#include "gilscope.h"
#include "helpers.h"

#define FIRST_WAITS_RECORDED 16 /* of each thread, so that one with a short life has a sample too */
#define LONGEST_POLL_US 20000 /* With a longer switch interval, a WAIT would be sent too late to be put in order. */
#define MAX_SUMMED_WAITS ((1 << (32 - SUMMED_TIME_BITS)) - 1)

/* Returns whether the wait that begins now is left out, unless it turns out long. */
static __always_inline int may_sum_wait(struct hit *hit)
{
	struct thread *thread = hit->thread;
	struct target *target = hit->target;

	if (!target->waits_per_period || target->level != LEVEL_WAITS || target->switch_interval > LONGEST_POLL_US)
		return 0;
	if (hit->now >= target->period_end) {
		target->period_end = hit->now + SUMMING_PERIOD_NS;
		target->waits_in_period = 0;
	}
	if (target->waits_in_period >= target->waits_per_period && thread->gil_waits >= FIRST_WAITS_RECORDED &&
	    !thread->waited_long)
		return 1;
	target->waits_in_period++;
	thread->gil_waits++;
	return 0;
}

/* Sends the thread's sum, if it has one. */
static __always_inline void send_summed_waits(struct hit *hit)
{
	struct thread *thread = hit->thread;

	if (!thread->summed_waits)
		return;
	emit_event_for(hit, thread->tid, TYPE_SUMMED, KIND_GIL, thread->last_gil, 0,
		       thread->summed_waits << SUMMED_TIME_BITS | thread->summed_ns / 1000, 0);
	thread->summed_waits = 0;
	thread->summed_ns %= 1000;
}

/*
 * Handles the end of a sleep in which a thread polled for the GIL. Returns true if it has been summed. If it was
 * left out but has turned out long, its WAIT is sent now, with the time at which it began.
 */
static __always_inline int end_gil_poll(struct hit *hit)
{
	struct thread *thread = hit->thread;
	s64 now = hit->now, since = thread->polls_since;
	u32 is_left_out = thread->is_left_out;

	thread->polls_since = thread->is_left_out = 0;
	thread->waited_long = !thread->waker || now - since >= SHORT_WAIT_NS;
	if (!is_left_out)
		return 0;
	if (thread->waited_long) {
		hit->now = since;
		emit_event_for(hit, thread->tid, TYPE_WAIT, KIND_GIL, thread->futex_lock, 0, thread->step.arg, 0);
		hit->now = now;
		return 0;
	}
	thread->futex_lock = thread->wait_kind = 0;
	thread->summed_ns += now - since;
	if (++thread->summed_waits >= MAX_SUMMED_WAITS)
		send_summed_waits(hit);
	return 1;
}
