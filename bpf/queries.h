/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* The programs that the recorder runs itself, to ask the kernel what /proc doesn't tell. */
#pragma once

#include "cpu.h"
#include "gilscope.h"
#include "helpers.h"
#include "maps.h"
#include "memory.h"
#include "threads.h"

/* Stores the recorder's PID namespace and its level in the settings. The recorder runs this once. */
static __always_inline int handle_locate_recorder(void)
{
	struct settings *settings = get_settings();
	u64 pid;

	if (!settings)
		return 1;
	pid = read_kernel_u64(bpf_get_current_task() + settings->task_thread_pid);
	settings->ns_level = read_kernel_u32(pid + settings->pid_level);
	settings->ns = id_at_level(settings, pid, settings->ns_level).ns;
	return 0;
}

/*
 * Writes a task's registers, if it is a thread of settings->iterated_pid. For a sleeping thread, /proc gives only
 * the stack pointer and the instruction pointer, and unwinding needs the others too.
 *
 * `context` is the kernel's struct bpf_iter__task: a pointer to a struct that starts with the seq_file, then the task.
 */
static __always_inline int handle_task(void ***context)
{
	struct settings *settings = get_settings();
	struct task_registers out = {};
	void *sequence = context[0][0], *task = context[1];

	if (!settings || !task)
		return 0;
	/* The verifier restricts arithmetic on the typed pointer, so read the task's address as a plain number. */
	bpf_probe_read_kernel(&out.tid, sizeof(out.tid), (u64)(context + 1));
	if (visible_pid(settings, out.tid) != settings->iterated_pid)
		return 0;
	out.tid = visible_id(settings, out.tid);
	bpf_probe_read_kernel(out.registers, WORD_BYTES * CAPTURED_REGS_WORDS, bpf_task_pt_regs(task));
	bpf_seq_write(sequence, &out, sizeof(out));
	return 0;
}
