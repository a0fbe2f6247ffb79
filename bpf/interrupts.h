/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Handles what interrupts a thread: signals, and the recorder's sampling timer. */
#pragma once

#include "events.h"
#include "gil.h"
#include "gilscope.h"
#include "hash.h"
#include "helpers.h"
#include "maps.h"
#include "memory.h"
#include "plan.h"
#include "python.h"
#include "sites.h"
#include "stacks.h"
#include "steps.h"
#include "threads.h"

/* A bit for each of SIGILL, SIGTRAP, SIGABRT, SIGBUS, SIGFPE, SIGSEGV and SIGSYS. */
#define CRASH_SIGNALS (1 << 4 | 1 << 5 | 1 << 6 | 1 << 7 | 1 << 8 | 1 << 11 | 1U << 31)
#define LAST_CRASH_SIGNAL 31
#define HANDLER_IGNORE 1 /* SIG_IGN */
#define SIGNAL_WAS_IGNORED 1 /* the kernel's TRACE_SIGNAL_IGNORED */

#define TIMER_SAMPLING_NS 12000000 /* The timer samples for this long after a waiter found the GIL stuck. */
#define SAMPLE_IGNORED_IP_BITS 8 /* Samples whose addresses differ only in these low bits share a site. */

/* Records the delivery of a crash signal, with its stack. `action` is the kernel's struct k_sigaction for it. */
static __always_inline int handle_signal(u64 number, u64 action)
{
	struct hit hit;
	u64 handler;

	if (number > LAST_CRASH_SIGNAL || !(CRASH_SIGNALS >> number & 1) || !load_thread(&hit) || !load_target(&hit))
		return 0;
	handler = read_kernel_u64(action);
	if (handler == HANDLER_IGNORE)
		return 0;
	begin_step(&hit);
	check_finalizing(&hit);
	set_step_position(plan_rare_event(&hit, TYPE_SIGNAL, number, handler ? 0 : FLAG_FATAL),
			  bpf_task_pt_regs(bpf_get_current_task_btf()));
	run_step(&hit, 0);
	return 0;
}

/* Records when a process was sent a signal, so that the recorder doesn't pass the same one on to it. */
static __always_inline int handle_signal_sent(u64 number, u64 task, u32 result)
{
	struct settings *settings = get_settings();
	struct process *process;
	u32 pid;

	if (!settings || number >= LOW_SIGNALS || result == SIGNAL_WAS_IGNORED)
		return 0;
	pid = visible_pid(settings, task);
	process = lookup_process(&pid);
	if (process)
		process->signalled[number] = bpf_ktime_get_ns();
	return 0;
}

/* Samples a thread that is keeping the GIL from others. Its waiters can't see its native frames, but a timer can. */
static __always_inline int handle_timer(void)
{
	struct hit hit;
	struct step *step;
	struct gil_state gil;
	u64 hash;

	if (!load_thread(&hit) || !load_target(&hit))
		return 0;
	hit.now = bpf_ktime_get_ns();
	if (hit.now - hit.target->starved > TIMER_SAMPLING_NS)
		return 0;
	gil = read_gil(&hit, hit.target->starved_gil);
	if (gil.locked != 1 || native_id_of(hit.target, gil.last_holder) != hit.thread->ns_tid)
		return 0;
	step = &hit.thread->sample;
	set_step_position(step, bpf_task_pt_regs(bpf_get_current_task_btf()));
	step->type = TYPE_SAMPLE;
	step->actions = DO_DEEP_SITE | DO_NATIVE_STACK;
	step->tstate = gil.last_holder;
	step->ns_tid = hit.thread->ns_tid;
	hash = mix_hash(mix_hash(hit.thread->image, step->sp), step->ip >> SAMPLE_IGNORED_IP_BITS);
	step->request.site = hash_python(hit.target, step, step->tstate, hash) | 1;
	barrier();
	if (!lookup_seen(&step->request.site))
		send_capture(&hit, step);
	emit_event_for(&hit, hit.thread->tid, TYPE_SAMPLE, KIND_GIL, hit.target->starved_gil, step->request.site,
		       step->ns_tid, FLAG_HOLDS_GIL);
	return 0;
}
