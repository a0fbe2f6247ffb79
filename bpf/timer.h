/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Samples the threads that are on a CPU. Naming a stack is what costs the recorder, so a sample has only its
 * Python frames, unless its thread has none or is keeping the GIL from others.
 */
#pragma once

#include "events.h"
#include "gil.h"
#include "gilscope.h"
#include "hash.h"
#include "helpers.h"
#include "maps.h"
#include "plan.h"
#include "python.h"
#include "short_waits.h"
#include "sites.h"
#include "stacks.h"
#include "threads.h"

#define HOG_SAMPLING_NS 12000000 /* The GIL's holder gets native frames for this long after a waiter found it stuck. */
#define HOG_IGNORED_IP_BITS 8 /* Its samples share a site if their addresses differ only in these low bits. */
#define NATIVE_IGNORED_IP_BITS 12
#define NATIVE_CAPTURE_PERIOD_NS 50000000
#define MAX_SAMPLED_STACKS 2000 /* of a process. Later samples share one stack for each function and its caller. */

/* Returns the thread state with which this thread keeps a GIL that a waiter has just found stuck, or 0. */
static __always_inline u64 hogging_tstate(struct hit *hit)
{
	struct gil_state gil;

	if (hit->now - hit->target->starved > HOG_SAMPLING_NS)
		return 0;
	gil = read_gil(hit, hit->target->starved_gil);
	return gil.locked == 1 && native_id_of(hit->target, gil.last_holder) == hit->thread->ns_tid ? gil.last_holder : 0;
}

/* Plans the sample of a thread that has Python frames. */
static __always_inline void plan_python_sample(struct hit *hit, struct step *step, u64 frame)
{
	struct layout *layout = &hit->target->layout;
	u64 site = hash_python(hit->target, step, step->tstate, hit->thread->image) | 1;

	if (hit->target->sampled_stacks >= MAX_SAMPLED_STACKS && !lookup_seen(&site)) {
		site = mix_hash(hit->thread->image, read_u64(frame + layout->frame_code));
		site = mix_hash(site, read_u64(read_u64(frame + layout->frame_previous) + layout->frame_code)) | 1;
	}
	step->request.site = site;
}

/* Plans the sample of a thread that runs no Python. It gets no site if a new stack can't be afforded. */
static __always_inline void plan_native_sample(struct hit *hit, struct step *step)
{
	struct target *target = hit->target;
	u64 site = mix_hash(hit->thread->image, hit->thread->pointer - step->sp);

	step->actions |= DO_NATIVE_STACK;
	step->request.site = site = mix_hash(site, step->ip >> NATIVE_IGNORED_IP_BITS) | 1;
	if (lookup_seen(&site))
		return;
	if (hit->now < target->next_native_capture || target->sampled_stacks >= 2 * MAX_SAMPLED_STACKS)
		step->request.site = 0;
	else
		target->next_native_capture = hit->now + NATIVE_CAPTURE_PERIOD_NS;
}

/* Runs on each CPU once in every TIMER_PERIOD_NS. */
static __always_inline int handle_timer(void)
{
	struct hit hit = { .settings = get_settings() };
	struct thread *thread;
	struct step *step;
	u64 hogging, frame, flags;

	if (!hit.settings)
		return 0;
	hit.now = clock_now(hit.settings);
	send_lasting_waits(&hit);
	if (!load_living_thread(&hit) || !load_target(&hit))
		return 0;
	thread = hit.thread;
	/* If this timer is late, the host of a virtual machine had taken the CPU away. */
	if (thread->last_on_cpu && hit.now - thread->last_on_cpu > 2 * TIMER_PERIOD_NS)
		emit_ready(&hit, hit.now - thread->last_on_cpu - TIMER_PERIOD_NS, 0);
	thread->last_on_cpu = hit.now;
	step = &thread->sample;
	set_step_position(step, bpf_task_pt_regs(bpf_get_current_task_btf()));
	hogging = hogging_tstate(&hit);
	step->type = hogging ? TYPE_SAMPLE : TYPE_RUNNING;
	step->actions = DO_DEEP_SITE;
	step->tstate = hogging ?: bound_tstate(&hit);
	step->ns_tid = thread->ns_tid;
	barrier();
	frame = top_frame(&hit.target->layout, step->tstate);
	if (step->type == TYPE_SAMPLE) {
		u64 hash = mix_hash(mix_hash(thread->image, step->sp), step->ip >> HOG_IGNORED_IP_BITS);

		step->actions |= DO_NATIVE_STACK;
		step->request.site = hash_python(hit.target, step, step->tstate, hash) | 1;
	} else if (frame) {
		plan_python_sample(&hit, step, frame);
	} else {
		plan_native_sample(&hit, step);
	}
	barrier();
	if (step->request.site && !lookup_seen(&step->request.site)) {
		hit.target->sampled_stacks++;
		send_capture(&hit, step, 0);
	}
	barrier();
	if (step->type == TYPE_SAMPLE)
		emit_event_for(&hit, thread->tid, TYPE_SAMPLE, KIND_GIL, hit.target->starved_gil, step->request.site,
			       step->ns_tid, FLAG_HOLDS_GIL);
	flags = context_flag(&hit, step->tstate);
	emit_event_for(&hit, thread->tid, TYPE_RUNNING, KIND_NONE, 0, step->request.site, TIMER_PERIOD_NS, flags);
	return 0;
}
