/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Handles signals: those that crash a thread, and those that the recorder must not pass on twice. */
#pragma once

#include "events.h"
#include "gil.h"
#include "gilscope.h"
#include "glibc.h"
#include "helpers.h"
#include "maps.h"
#include "memory.h"
#include "plan.h"
#include "stacks.h"
#include "steps.h"
#include "threads.h"

#define HANDLER_IGNORE 1 /* SIG_IGN */
#define SIGNAL_WAS_IGNORED 1 /* the kernel's TRACE_SIGNAL_IGNORED */

/* Records the delivery of a crash signal, with its stack. `action` is the kernel's struct k_sigaction for it. */
static __always_inline int handle_signal(u64 number, u64 action)
{
	struct hit hit;
	u64 handler;

	if (!is_crash_signal(number) || !load_thread(&hit) || !load_target(&hit))
		return 0;
	handler = read_kernel_u64(action);
	if (handler == HANDLER_IGNORE)
		return 0;
	hit.now = clock_now(hit.settings);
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
		process->signalled[number] = clock_now(settings);
	return 0;
}
