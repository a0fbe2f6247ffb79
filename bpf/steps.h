/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Begins and runs a step. The expensive work is in one function, run_step(), so that each program has one
 * copy of it and the verifier checks it only once. The barriers in it let the verifier's paths join again.
 */
#pragma once

#include "events.h"
#include "gil.h"
#include "gilscope.h"
#include "helpers.h"
#include "holds.h"
#include "maps.h"
#include "memory.h"
#include "orders.h"
#include "plan.h"
#include "python.h"
#include "sites.h"
#include "stacks.h"

#define SAMPLE_PERIOD_NS 1000000
#define SAMPLE_PERIOD_AFTER_CAPTURE_NS 5000000
#define LONG_SWITCH_INTERVAL_US 20000

/* A thread's name is read again each time its steps have grown by a factor, and later at a fixed period. */
#define NAME_BACKOFF_FACTOR 8
#define NAME_BACKOFF_LIMIT_STEPS (1 << 14)
#define NAME_PERIOD_STEPS (1 << 16)
#define FIRST_FRAME_WAIT_STEPS 64 /* For this long, the first read waits until the thread has a Python frame. */

/*
 * Empties the step of a hit whose time is set. If this is the thread's first hit in a window, or no window is
 * open, it also forgets what the thread held and asked for, since no probe has been following that.
 */
static __always_inline void begin_step(struct hit *hit)
{
	struct thread *thread = hit->thread;

	thread->step.actions = 0;
	if (thread->window == hit->target->window && thread->window)
		return;
	thread->window = hit->target->window;
	thread->order.depth = thread->aside_holds = thread->once_holds = thread->waits_for_gil = 0;
	thread->held_hash = thread->site_hash = thread->wanted_sp = thread->next_sem = thread->cond = 0;
	thread->wanted.lock = thread->released.lock = thread->initializer = 0;
	thread->aside_hash = thread->order.deep_since = 0;
	refresh_gil_hold(hit);
}

/*
 * Turns the step into a sample of the GIL's holder. A waiter shares the holder's memory, so it can read where
 * the holder is, at no cost to the holder.
 */
static __always_inline void sample_holder(struct hit *hit, struct step *step)
{
	struct target *target = hit->target;
	struct gil_state gil = read_gil(hit, hit->thread->last_gil);

	step->actions = 0;
	if (gil.locked != 1)
		return;
	step->type = TYPE_SAMPLE;
	step->actions = DO_DEEP_SITE | DO_SAMPLE;
	step->tstate = gil.last_holder;
	step->ns_tid = native_id_of(target, gil.last_holder);
	step->request.site = hash_python(target, step, gil.last_holder, hit->thread->image) | 1;
	target->next_sample = hit->now + SAMPLE_PERIOD_NS;
	if (!lookup_seen(&step->request.site)) {
		step->actions |= DO_CAPTURE;
		target->next_sample = hit->now + SAMPLE_PERIOD_AFTER_CAPTURE_NS;
	}
}

/*
 * Returns whether the waiter should put off capturing its own stack, so that the holder's can be captured.
 *
 * A hit makes only one capture, since Linux 6.1's verifier refuses two. Normally the waiter's own stack goes
 * first, and the holder's follows a switch interval later. If that interval is long, they change places.
 */
static __always_inline int postpone_own_capture(struct hit *hit, struct step *step)
{
	struct thread *thread = hit->thread;

	if (!(step->actions & DO_SAMPLE) || thread->postponed_site == step->request.site ||
	    hit->target->switch_interval < LONG_SWITCH_INTERVAL_US)
		return 0;
	thread->postponed_site = step->request.site;
	return 1;
}

/*
 * From time to time, turns the step into a capture that only sends the thread's name. A thread may live for
 * less time than the recorder needs to look, and it may rename itself.
 */
static __always_inline void read_name_when_due(struct hit *hit, struct step *step)
{
	struct thread *thread = hit->thread;

	if (++thread->steps < thread->next_name_step)
		return;
	step->tstate = own_tstate(hit);
	if (!top_frame(&hit->target->layout, step->tstate) && thread->steps < FIRST_FRAME_WAIT_STEPS)
		return;
	thread->next_name_step = thread->steps < NAME_BACKOFF_LIMIT_STEPS ? thread->steps * NAME_BACKOFF_FACTOR :
									    thread->steps + NAME_PERIOD_STEPS;
	step->request.site = 0;
	step->ns_tid = thread->ns_tid;
	step->actions = step->tstate ? DO_CAPTURE : 0;
}

/* Does what the handler has planned. Only the program for sleeps sets `asleep`, so the others lack its code. */
static __always_inline void run_step(struct hit *hit, const int asleep)
{
	struct thread *thread = hit->thread;
	struct step *step = &thread->step;
	struct hold *request = &step->request;

	barrier();
	if (!step->actions)
		return;
	if (step->actions & DO_SITE) {
		request->site = site_of(hit, step);
		if (!lookup_seen(&request->site) && needs_own_stack(hit, step) &&
		    !(asleep && postpone_own_capture(hit, step)))
			step->actions |= DO_CAPTURE | DO_NATIVE_STACK;
	}
	barrier();
	if (asleep && step->actions & DO_CONTEXT)
		request->flags |= context_flag(hit, step->tstate);
	if (step->actions & DO_ORDER)
		send_order(hit, request);
	barrier();
	if (step->actions & DO_EMIT)
		emit_event_for(hit, thread->tid, step->type, request->kind, request->lock, request->site, step->arg,
			       request->flags);
	if (step->actions & DO_HOLD)
		push_hold(hit, request);
	if (step->actions & DO_REMEMBER)
		thread->wanted = *request;
	barrier();
	if (!asleep && step->actions & DO_ATTEMPT)
		thread->attempt = *request;
	barrier();
	if (step->actions & DO_CAPTURE)
		step->actions &= ~DO_SAMPLE; /* A hit makes only one capture. */
	else if (asleep && step->actions & DO_SAMPLE)
		sample_holder(hit, step);
	else
		read_name_when_due(hit, step);
	barrier();
	if (step->actions & DO_CAPTURE)
		send_capture(hit, step, asleep);
	barrier();
	if (asleep && step->actions & DO_SAMPLE)
		emit_event_for(hit, thread->tid, TYPE_SAMPLE, KIND_GIL, thread->last_gil, request->site, step->ns_tid,
			       thread->polls > 1 ? FLAG_TIMED_OUT : 0);
}
