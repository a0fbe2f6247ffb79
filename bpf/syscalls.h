/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Handles system calls: futex waits, and the few others that tell of mappings, new threads and teardown. */
#pragma once

#include "cpu.h"
#include "events.h"
#include "gil.h"
#include "gilscope.h"
#include "helpers.h"
#include "maps.h"
#include "memory.h"
#include "plan.h"
#include "processes.h"
#include "stacks.h"
#include "steps.h"
#include "threads.h"
#include "waits.h"

#define MMAP_PROT_EXEC 4
#define MMAP_ANONYMOUS 0x20
#define NEW_THREAD_STEPS 8 /* A thread that has made fewer steps than this is still starting. */

/* Runs on entry to every system call on the host, so it first leaves out those that don't matter. */
static __always_inline int handle_sys_enter(u64 registers, u64 number)
{
	struct hit hit;
	struct step *step;
	u64 first, saved[SYSCALL_REGS_WORDS];
	u32 op;

	if (number != SYS_FUTEX && number != SYS_OPENAT && number != SYS_MMAP && number != SYS_SIGACTION &&
	    number != SYS_PAUSE && number != SYS_GETTID)
		return 0;
	bpf_probe_read_kernel(saved, sizeof(saved), registers);
	first = saved[REG_ARG0];
	op = saved[REG_ARG1] & FUTEX_OP_MASK;
	if (number == SYS_FUTEX && op != FUTEX_OP_WAIT && op != FUTEX_OP_WAIT_BITSET && op != FUTEX_OP_LOCK_PI &&
	    op != FUTEX_OP_LOCK_PI2)
		return 0;
	if (!load_thread(&hit))
		return 0;
	switch (number) {
	case SYS_OPENAT:
		hit.thread->opened_path = saved[REG_ARG1];
		return 0;
	case SYS_MMAP:
		if (saved[REG_ARG2] & MMAP_PROT_EXEC && !(saved[REG_SYSCALL_ARG3] & MMAP_ANONYMOUS)) {
			hit.thread->map_length = saved[REG_ARG1];
			hit.thread->map_offset = saved[REG_SYSCALL_ARG5];
		}
		return 0;
	}
	if (!load_target(&hit))
		return 0;
	step = &hit.thread->step;
	step->futex_op = saved[REG_ARG1];
	step->futex_value = saved[REG_ARG2];
#if defined(GILSCOPE_x86_64)
	step->ip = saved[REG_IP];
	step->sp = saved[REG_SP];
	step->bp = saved[REG_BP];
#else
	set_step_position(step, registers);
#endif
	begin_step(&hit);
	barrier();
	if (number == SYS_FUTEX) {
		if (inside_gil(&hit, first))
			wait_for_gil(&hit, first, saved[REG_SYSCALL_ARG3] != 0);
		else
			wait_for_lock(&hit, parked_on(&hit, first), saved[REG_SYSCALL_ARG3] != 0);
	} else if (number == SYS_GETTID) {
		/* A new Thread asks for its native id at once, and may never wait or let go of the GIL. */
		step->actions = DO_NAME;
		/* On 3.15, the thread's base frame makes an earlier step read the name too soon. */
		if (hit.thread->steps < NEW_THREAD_STEPS)
			hit.thread->next_name_step = 0;
	} else if (check_finalizing(&hit) && number == SYS_PAUSE) {
		/* A sigaction only runs the check above: finalization restores the signal handlers early on. */
#if defined(GILSCOPE_aarch64)
		if (saved[REG_ARG1] || saved[REG_ARG2]) /* A ppoll with descriptors or a timeout is no pause. */
			return 0;
#endif
		plan_teardown(&hit, TEARDOWN_PARKED);
	}
	run_step(&hit, 1);
	return 0;
}

/* Runs at the return from every system call on the host, and ends a futex wait or an executable mmap. */
static __always_inline int handle_sys_exit(u64 registers, s64 result)
{
	u32 number = read_kernel_u32(registers + WORD_BYTES * REG_SYSCALL_NUMBER), tid;
	struct hit hit;

	if (number != SYS_FUTEX && number != SYS_MMAP)
		return 0;
	hit.settings = get_settings();
	if (!hit.settings)
		return 0;
	tid = current_tid(hit.settings);
	hit.thread = lookup_thread(&tid);
	if (!hit.thread)
		return 0;
	if (hit.thread->futex_lock)
		futex_returned(&hit, result);
	else if (hit.thread->map_length)
		note_mapping(&hit, result);
	return 0;
}
