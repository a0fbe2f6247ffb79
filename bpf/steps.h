/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * What every handler begins and ends with. A handler only plans a step; finish() then does the dear part,
 * so that it is compiled and verified once for each program.
 */
#pragma once

#define SAMPLE_PERIOD 1000000
#define NEW_SAMPLE_PERIOD 5000000 /* after one that needed a capture */
#define LONG_INTERVAL_US 20000

/* Nothing that a thread did in one window is carried into the next. */
INLINE void enter_window(struct here *here)
{
	struct thread *thread = here->thread;

	here->now = now_ns();
	thread->step.todo = 0;
	if (thread->window == here->target->window && thread->window)
		return;
	thread->window = here->target->window;
	thread->order.depth = thread->excess = thread->onces = thread->waits_for_gil = 0;
	thread->held_hash = thread->site_hash = thread->wanted_sp = thread->intent = thread->cond = 0;
	thread->wanted.lock = 0;
	look_at_gil(here);
}

/* A waiter shares the holder's memory, so it can read where the holder is, at no cost to the holder. */
INLINE void sample_holder(struct here *here, struct step *step)
{
	struct target *target = here->target;
	struct gil_state gil = read_gil(here, here->thread->near_gil);

	step->todo = 0;
	if (gil.locked != 1)
		return;
	step->type = TYPE_SAMPLE;
	step->todo = TODO_DEEP | TODO_SAMPLE;
	step->tstate = gil.last_holder;
	step->ns_tid = native_id_of(target, gil.last_holder);
	step->request.site = hash_python(target, step, gil.last_holder, here->thread->image) | 1;
	target->next_sample = here->now + SAMPLE_PERIOD;
	if (!find_seen(&step->request.site)) {
		step->todo |= TODO_CAPTURE;
		target->next_sample = here->now + NEW_SAMPLE_PERIOD;
	}
}

/*
 * A hit makes one capture, since two don't pass Linux 6.1's verifier. The waiter's own stack goes first,
 * and the holder's a switch interval later. Where that is set to be long, they go the other way round.
 */
INLINE int yields_to_sample(struct here *here, struct step *step)
{
	struct thread *thread = here->thread;

	if (!(step->todo & TODO_SAMPLE) || thread->yielded == step->request.site ||
	    user64(cond_of(here, thread->near_gil) + GIL_INTERVAL) < LONG_INTERVAL_US)
		return 0;
	thread->yielded = step->request.site;
	return 1;
}

/* A thread may live for less time than the recorder needs to look, and it may rename itself. */
INLINE void read_name_when_due(struct here *here, struct step *step)
{
	struct thread *thread = here->thread;

	if (++thread->steps < thread->name_at)
		return;
	step->tstate = own_tstate(here);
	if (!top_frame(&here->target->layout, step->tstate) && thread->steps < 64)
		return;
	thread->name_at = thread->steps < (1 << 14) ? thread->steps * 8 : thread->steps + (1 << 16);
	step->request.site = 0;
	step->ns_tid = thread->ns_tid;
	step->todo = step->tstate ? TODO_CAPTURE : 0;
}

INLINE void finish(struct here *here, const int may_sample)
{
	struct thread *thread = here->thread;
	struct step *step = &thread->step;
	struct hold *request = &step->request;

	FORGET();
	if (!step->todo)
		return;
	if (step->todo & TODO_SITE) {
		request->site = site_of(here, step);
		if (!find_seen(&request->site) && is_news(here, step) && !(may_sample && yields_to_sample(here, step)))
			step->todo |= TODO_CAPTURE | TODO_NATIVE;
	}
	FORGET();
	if (step->todo & TODO_ORDER)
		send_order(here, request);
	FORGET();
	if (step->todo & TODO_EMIT)
		emit_for(here, thread->tid, step->type, request->kind, request->lock, request->site, step->arg,
			 request->flags);
	if (step->todo & TODO_HOLD)
		push_hold(here, request);
	if (step->todo & TODO_WANT)
		thread->wanted = *request;
	FORGET();
	if (step->todo & TODO_CAPTURE)
		step->todo &= ~TODO_SAMPLE; /* one capture a hit */
	else if (may_sample && step->todo & TODO_SAMPLE)
		sample_holder(here, step);
	else
		read_name_when_due(here, step);
	FORGET();
	if (step->todo & TODO_CAPTURE)
		send_capture(here, step);
	FORGET();
	if (may_sample && step->todo & TODO_SAMPLE)
		emit_for(here, thread->tid, TYPE_SAMPLE, KIND_GIL, thread->near_gil, request->site, step->ns_tid,
			 thread->polls > 1 ? FLAG_TIMED_OUT : 0);
}
