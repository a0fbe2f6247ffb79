/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Follows threads on and off the CPUs: every sleep, who ended it, and the time in which a thread was ready
 * but had no CPU. These programs run for every task on the host, so each first leaves out the others.
 */
#pragma once

#include "cpu.h"
#include "events.h"
#include "gil.h"
#include "gilscope.h"
#include "helpers.h"
#include "maps.h"
#include "memory.h"
#include "plan.h"
#include "short_waits.h"
#include "stacks.h"
#include "steps.h"
#include "threads.h"
#include "waits.h"
#include "wakers.h"

/* The bits of a task's state. With none of them set, it is ready to run. */
enum { STATE_UNINTERRUPTIBLE = 2, STATE_STOPPED = 4, STATE_TRACED = 8 };

#define SLEEPS_PER_FLUSH 16

/* Counts a sleep for the overhead limit, as count_hit() counts a uprobe. */
static __always_inline void count_sleep(struct thread *thread)
{
	struct process *process;

	thread->sleeps += HITS_PER_SLEEP - thread->is_left_out;
	if (thread->sleeps < SLEEPS_PER_FLUSH)
		return;
	process = lookup_process(&thread->pid);
	if (process)
		__atomic_fetch_add(&process->sleeps, thread->sleeps, __ATOMIC_RELAXED);
	thread->sleeps = 0;
}

/* Returns whether a call is pause(), with which the interpreter parks a thread for good. */
static __always_inline int is_pause(struct step *step)
{
#if defined(GILSCOPE_aarch64)
	if (step->arguments[1] || step->arguments[2]) /* A ppoll with descriptors or a timeout is no pause. */
		return 0;
#endif
	return step->call == SYS_PAUSE;
}

/* Returns the call that a stop interrupted, as far as its arguments tell. tracer/process/procfs.py repeats this. */
static __always_inline u32 resumed_call(struct step *step)
{
	u32 op = step->arguments[1] & FUTEX_OP_MASK, flags = (u32)step->arguments[1] - op;

	if (step->arguments[0] < MAX_CLOCKS)
		return step->arguments[2] ? SYS_CLOCK_NANOSLEEP : SYS_RESTART;
	if (!flags || flags & ~FUTEX_FLAGS || !step->arguments[3])
		return SYS_RESTART;
	return op == FUTEX_OP_WAIT || op == FUTEX_OP_WAIT_BITSET ? SYS_FUTEX : SYS_RESTART;
}

/* Copies the current thread's system call, and where it made it, into a step. */
static __always_inline void read_call(struct step *step)
{
	u64 registers = bpf_task_pt_regs(bpf_get_current_task_btf()), saved[SYSCALL_REGS_WORDS];

	bpf_probe_read_kernel(saved, sizeof(saved), registers);
	step->arguments[0] = saved[REG_ARG0];
	step->arguments[1] = saved[REG_ARG1];
	step->arguments[2] = saved[REG_ARG2];
	step->arguments[3] = saved[REG_SYSCALL_ARG3];
	step->arguments[4] = saved[REG_SYSCALL_ARG4];
#if defined(GILSCOPE_x86_64)
	step->call = saved[REG_SYSCALL_NUMBER];
	step->ip = saved[REG_IP];
	step->sp = saved[REG_SP];
	step->bp = saved[REG_BP];
#else
	step->call = call_number(registers);
	set_step_position(step, registers);
#endif
	barrier();
	if (step->call == SYS_RESTART)
		step->call = resumed_call(step);
	barrier();
}

/*
 * Handles the current thread's going to sleep. No other probe of this thread can be under way, since none
 * sleeps, so its step is free.
 */
static __always_inline void fall_asleep(struct hit *hit, u32 state)
{
	struct thread *thread = hit->thread;
	struct step *step = &thread->step;

	read_call(step);
	/* The cgroup freezer puts a running thread into a plain sleep. */
	if (step->call == NOT_IN_CALL && !(state & STATE_UNINTERRUPTIBLE)) {
		thread->ready_since = hit->now;
		thread->ready_flags = FLAG_STOPPED;
		return;
	}
	begin_step(hit);
	barrier();
	if (step->call == SYS_FUTEX && is_futex_wait(step->arguments[1]) && !(state & STATE_UNINTERRUPTIBLE)) {
		wait_on_futex(hit);
		barrier();
		if (thread->wait_kind == KIND_GIL)
			begin_gil_sleep(hit);
	} else if (is_pause(step) && check_finalizing(hit)) {
		plan_teardown(hit, TEARDOWN_PARKED);
	} else if (!thread->waits_for_gil) {
		wait_in_call(hit);
	}
	barrier();
	count_sleep(thread);
	barrier();
	if (!thread->is_left_out)
		send_summed_waits(hit);
	run_step(hit, 1);
}

/* Sends the events of a thread that gets a CPU. It is not the current thread yet, so its memory can't be read. */
static __always_inline void resume(struct hit *hit)
{
	struct thread *thread = hit->thread;
	s64 since = thread->ready_since ?: thread->woken_at;

	if (thread->gil_sleep_since && end_gil_sleep(hit))
		since = 0; /* That time is part of the summed wait. */
	if (since && hit->now - since >= MIN_READY_NS)
		emit_ready(hit, hit->now - since, thread->ready_flags);
	if (thread->wait_kind)
		end_wait(hit);
	thread->ready_since = thread->woken_at = thread->ready_flags = 0;
	thread->last_on_cpu = hit->now;
}

/* Runs at each context switch. `previous` is the current task, and `next` takes its place. */
static __always_inline int handle_switch(u8 preempted, u64 previous, u64 next)
{
	struct hit hit = { .settings = get_settings() };
	u32 state, tid;

	if (!hit.settings)
		return 0;
	tid = task_tid(hit.settings, next);
	hit.thread = tid ? lookup_thread(&tid) : 0;
	if (hit.thread && hit.thread->pointer) { /* It is set once the thread is known to belong to a target. */
		hit.now = clock_now(hit.settings);
		resume(&hit);
	}
	barrier();
	if (!load_living_thread(&hit) || !load_target(&hit))
		return 0;
	hit.now = hit.now ?: clock_now(hit.settings);
	state = preempted ? 0 : read_kernel_u32(previous + hit.settings->task_state);
	if (state && !(state & (STATE_STOPPED | STATE_TRACED))) {
		fall_asleep(&hit, state);
	} else {
		hit.thread->ready_since = hit.now;
		hit.thread->ready_flags = state ? FLAG_STOPPED : 0;
	}
	return 0;
}

/* Runs at each wake-up, in the context that causes it. It may come before the sleeper's own switch has ended. */
static __always_inline int handle_waking(void *context, u64 task)
{
	struct settings *settings = get_settings();
	struct thread *thread;
	u32 tid;

	if (!settings)
		return 0;
	tid = task_tid(settings, task);
	thread = lookup_thread(&tid);
	if (!thread)
		return 0;
	thread->woken_at = clock_now(settings);
	thread->waker = current_task_wakes(settings, thread, context) ? current_tid(settings) ?: UNKNOWN_WAKER : 0;
	return 0;
}
