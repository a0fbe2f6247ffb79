/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Tells whether the current task causes a wake-up, or an interrupt that happened to land on it does.
 *
 * The kernel's preempt count says whether a CPU is in a hard interrupt or serves a softirq. Only one softirq is a
 * task's own doing. A packet for a local socket is put in the CPU's backlog, and the sender delivers that as
 * soon as it allows softirqs again.
 */
#pragma once

#include "cpu.h"
#include "gilscope.h"
#include "helpers.h"
#include "memory.h"

#define NOT_IN_CALL -1 /* the system call number of a thread that an interrupt or a fault took into the kernel */
#define KERNEL_STACK_BYTES 16384 /* No task's kernel stack is smaller, or is used deeper. */

/* Parts of the preempt count that are the same in every kernel. See include/linux/preempt.h. */
#define PREEMPTION_DISABLED 0xff
#define SERVING_SOFTIRQ 0x100
#define NAPI_IS_SCHEDULED 1 /* in the state of a struct napi_struct */

/* Returns the number of the system call that the thread with these saved registers is in. */
static __always_inline s32 call_number(u64 registers)
{
	return read_kernel_u32(registers + WORD_BYTES * REG_SYSCALL_NUMBER);
}

/* Returns the address from which this CPU's variables are counted. A task points to its CPU's run queue. */
static __always_inline u64 cpu_variables(struct settings *settings)
{
	u64 group = read_kernel_u64(bpf_get_current_task() + settings->task_group_queue);

	return read_kernel_u64(group + settings->group_run_queue) - settings->cpu_run_queue;
}

/* Returns whether this CPU is delivering its backlog. That is scheduled then, but napi_poll() has unlisted it. */
static __always_inline int delivers_backlog(struct settings *settings, u64 cpu)
{
	u64 node = cpu + settings->cpu_backlog_node;

	return read_kernel_u64(cpu + settings->cpu_backlog_state) & NAPI_IS_SCHEDULED && read_kernel_u64(node) == node;
}

/* Returns whether the current task causes the wake-up whose tracepoint has its arguments at `context`. */
static __always_inline int current_task_wakes(struct settings *settings, struct thread *sleeper, void *context)
{
	u64 registers = bpf_task_pt_regs(bpf_get_current_task_btf()), cpu;
	s32 call = call_number(registers);
	int on_own_stack = registers - (u64)context < KERNEL_STACK_BYTES; /* An interrupt of a call has another. */
	u32 count;

	if (call == NOT_IN_CALL)
		return 0;
	if ((sleeper->futex_lock || sleeper->waits_for_gil) && call != SYS_FUTEX && call != SYS_EXIT)
		return 0;
	if (!settings->hard_interrupt_bits)
		return on_own_stack;
	cpu = cpu_variables(settings);
#if defined(GILSCOPE_x86_64)
	count = read_kernel_u32(cpu + settings->preempt_count);
#else
	count = read_kernel_u32(bpf_get_current_task() + settings->preempt_count);
#endif
	if (count & settings->hard_interrupt_bits)
		return 0;
	if (!(count & SERVING_SOFTIRQ))
		return on_own_stack;
	/* local_bh_enable() keeps preemption disabled while it runs softirqs. The end of an interrupt doesn't. */
	return count & PREEMPTION_DISABLED && delivers_backlog(settings, cpu);
}
