/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Follows processes through fork, exec and exit without stopping them, and sends a note about each. */
#pragma once

#include "cpu.h"
#include "events.h"
#include "gilscope.h"
#include "hash.h"
#include "helpers.h"
#include "maps.h"
#include "memory.h"
#include "notes.h"
#include "plan.h"
#include "stacks.h"
#include "steps.h"
#include "short_waits.h"
#include "threads.h"

/* The recorder numbers its own images from 1, so those that the probes number have the top bit set. */
#define IMAGE_FROM_PROBES (1U << 31)
#define EXECS_BYTES 65536 /* tracer/sources/ebpf/engines/base.py repeats this. */

/* Returns the id for an image that a fork or an exec has just made. */
static __always_inline u32 new_image_id(s64 now, u32 pid)
{
	return mix_hash(now, pid) | IMAGE_FROM_PROBES;
}

/* Handles a new thread or a new process. It runs in the parent, and both arguments are tasks. */
static __always_inline int handle_fork(u64 parent, u64 child)
{
	struct hit hit;
	struct process *process;
	struct target *target;
	u32 pid, image, vfork;

	if (!load_thread(&hit))
		return 0;
	hit.now = clock_now(hit.settings);
	pid = visible_pid(hit.settings, child);
	if (pid == hit.thread->pid) {
		if (!load_target(&hit) || is_io_worker(hit.settings, child))
			return 0;
		send_note(&hit, WHAT_THREAD, hit.thread->image, child, 0, BPF_RB_NO_WAKEUP);
		emit_event_for(&hit, visible_id(hit.settings, child), TYPE_THREAD_START, KIND_NONE, 0, 0, 0, 0);
		return 0;
	}
	update_process(&pid, &hit.settings->blank_process);
	process = lookup_process(&pid);
	if (!process) {
		count_loss(hit.settings, CAUSE_MAP, hit.now);
		return 0;
	}
	image = process->image = new_image_id(hit.now, pid);
	vfork = read_kernel_u64(parent + hit.settings->task_mm) == read_kernel_u64(child + hit.settings->task_mm);
	if (!load_target(&hit)) {
		send_note(&hit, vfork ? WHAT_VFORK : WHAT_FORK, image, child, hit.thread->image, BPF_RB_FORCE_WAKEUP);
		return 0;
	}
	/* The child's waits are seen from its first instruction. The recorder sets its uprobes later. */
	if (!vfork) {
		update_target(&image, hit.target);
		target = lookup_target(&image);
		if (target) {
			target->level = LEVEL_WAITS;
			target->attachment = target->window = target->switch_interval = target->deletes_left = 0;
		} else {
			count_loss(hit.settings, CAUSE_MAP, hit.now);
		}
	}
	send_note(&hit, vfork ? WHAT_VFORK : WHAT_FORK, image, child, hit.thread->image, BPF_RB_FORCE_WAKEUP);
	begin_step(&hit);
	set_step_position(plan_rare_event(&hit, TYPE_FORK, image, vfork ? FLAG_VFORK : 0),
			  bpf_task_pt_regs(bpf_get_current_task_btf()));
	run_step(&hit, 0);
	return 0;
}

/* Wakes tracer/sources/start_hold_helper.py. Where none runs, the ring fills up and stays so. */
static __always_inline void announce_exec(u32 pid)
{
	u32 *record = reserve_exec();

	if (record) {
		*record = pid;
		bpf_ringbuf_submit(record, BPF_RB_FORCE_WAKEUP);
	}
}

/* Handles an exec, which gives the process a new image. That is no target until the recorder makes it one. */
static __always_inline int handle_exec(u64 task)
{
	struct hit hit;
	struct process *process;
	u32 pid, old;

	hit.settings = get_settings();
	if (!hit.settings)
		return 0;
	pid = current_pid(hit.settings);
	process = lookup_process(&pid);
	if (!process)
		return 0;
	hit.now = clock_now(hit.settings);
	old = process->image;
	process->image = new_image_id(hit.now, pid);
	delete_target(&old);
	delete_thread(&pid);
	announce_exec(pid);
	send_note(&hit, WHAT_EXEC, process->image, task, old, BPF_RB_FORCE_WAKEUP);
	return 0;
}

/* Returns whether the thread ends by its own exit call, and not with its process or by another thread's exec. */
static __always_inline int exits_alone(void)
{
	u64 registers = bpf_task_pt_regs(bpf_get_current_task_btf());

	return read_kernel_u32(registers + WORD_BYTES * REG_SYSCALL_NUMBER) == SYS_EXIT;
}

/* Handles the end of a thread, and of its process if it was the last thread. */
static __always_inline int handle_exit(u64 task)
{
	struct hit hit;
	u64 signal;
	u32 pid, tid, image, status, others;

	if (!load_thread(&hit))
		return 0;
	hit.now = clock_now(hit.settings);
	pid = hit.thread->pid;
	tid = hit.thread->tid;
	image = hit.thread->image;
	signal = read_kernel_u64(task + hit.settings->task_signal);
	others = read_kernel_u32(signal + hit.settings->signal_live);
	if (load_target(&hit)) {
		send_summed_waits(&hit);
		emit_event(&hit, TYPE_THREAD_EXIT, KIND_NONE, 0, 0);
		send_note(&hit, WHAT_THREAD_END, image, task, others && exits_alone(), BPF_RB_NO_WAKEUP);
	}
	delete_thread(&tid);
	if (others)
		return 0;
	status = read_kernel_u32(signal + hit.settings->signal_group_exit_code) ?:
		 read_kernel_u32(task + hit.settings->task_exit_code);
	send_note(&hit, WHAT_EXIT, image, task, status, BPF_RB_FORCE_WAKEUP);
	/* Forget the pid before it is free again, so that its next owner is not followed. */
	delete_process(&pid);
	delete_target(&image);
	return 0;
}
