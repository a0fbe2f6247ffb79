/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Under a limit on overhead, only sums most of a busy process's short waits for the GIL.
 *
 * The first waits of each period are recorded as usual, and show where the others were. A wait that was left out but
 * turns out long is sent late, by its own thread when it ends. One that lasts, and may never end, is sent by the timer
 * while the recorder can still put it in order. So a thread's waits are left out only while the timer knows of it.
 */
#pragma once

#include "events.h"
#include "gilscope.h"
#include "helpers.h"
#include "maps.h"

#define FIRST_WAITS_RECORDED 16 /* of each thread, so that one with a short life has a sample too */
#define LONGEST_POLL_US 20000 /* A long wait gets its stack at its next poll, which must come soon. */
#define MAX_SUMMED_WAITS ((1 << (32 - SUMMED_TIME_BITS)) - 1)
#define LASTING_WAIT_NS (2 * SHORT_WAIT_NS) /* so that the timer never sends a wait that its thread is summing */

static __always_inline struct summed_threads *get_summed_threads(void)
{
	u32 zero = 0;

	return lookup_summed_threads(&zero);
}

/* Has the timer check a thread's waits. Returns false if another thread has its place, or no timer has ever run. */
static __always_inline int tell_timer_of(u32 tid)
{
	struct summed_threads *list = get_summed_threads();
	u32 *place;

	if (!list || !list->next_check)
		return 0;
	place = &list->tids[tid % MAX_SUMMED_THREADS];
	if (!*place)
		*place = tid;
	return *place == tid;
}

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
	    !thread->waited_long && tell_timer_of(thread->tid))
		return 1;
	target->waits_in_period++;
	thread->gil_waits++;
	return 0;
}

/* Handles the start of a sleep for the GIL, whose WAIT has been planned. */
static __always_inline void begin_gil_sleep(struct hit *hit)
{
	struct thread *thread = hit->thread;

	thread->gil_sleep_since = hit->now;
	if (may_sum_wait(hit)) {
		thread->is_left_out = 1;
		thread->step.actions = 0;
	}
}

/* Sends the WAIT that was left out at the time `since`. */
static __always_inline void send_late_wait(struct settings *settings, struct thread *thread, s64 since)
{
	struct hit then = { .settings = settings, .thread = thread, .now = since };

	emit_event_for(&then, thread->tid, TYPE_WAIT, KIND_GIL, thread->futex_lock, 0, thread->step.arg, 0);
}

/* Runs on the timer. It sends the waits that were left out and still last, and forgets threads that are in none. */
static __always_inline void send_lasting_waits(struct hit *hit)
{
	struct summed_threads *list = get_summed_threads();

	if (!list || hit->now < list->next_check)
		return;
	list->next_check = hit->now + TIMER_PERIOD_NS / 2;
#pragma nounroll
	for (int i = 0; i < MAX_SUMMED_THREADS; i++) {
		u32 tid = list->tids[i];
		struct thread *thread = tid ? lookup_thread(&tid) : 0;
		s64 since = thread ? thread->gil_sleep_since : 0;

		barrier();
		if (!since || !thread->is_left_out) {
			list->tids[i] = 0;
		} else if (hit->now - since >= LASTING_WAIT_NS) {
			thread->is_left_out = 0;
			send_late_wait(hit->settings, thread, since);
		}
		barrier();
	}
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

/* Handles the end of a sleep for the GIL. Returns true if it has been summed. */
static __always_inline int end_gil_sleep(struct hit *hit)
{
	struct thread *thread = hit->thread;
	s64 now = hit->now, since = thread->gil_sleep_since;
	u32 is_left_out = thread->is_left_out, is_long = !thread->waker || now - since >= SHORT_WAIT_NS;

	thread->gil_sleep_since = thread->is_left_out = 0;
	/* A sleep without a timeout is on the GIL's mutex, as between two polls of one long wait. */
	if (is_long || thread->step.arguments[3])
		thread->waited_long = is_long;
	if (!is_left_out)
		return 0;
	if (is_long) {
		send_late_wait(hit->settings, thread, since);
		return 0;
	}
	thread->futex_lock = thread->wait_kind = 0;
	thread->summed_ns += now - since;
	if (++thread->summed_waits >= MAX_SUMMED_WAITS)
		send_summed_waits(hit);
	return 1;
}
