/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Follows threads from their start to their end. */
#pragma once

#include "hits.h"
#include "real.h"
#include "state.h"

/* Gives the current thread its state, which must be all zeros but for what its creator has set. */
static void adopt_thread(struct own_thread *me)
{
	struct thread *thread = &me->thread;

	thread->pid = process.pid;
	thread->tid = thread->ns_tid = system_call(SYS_gettid);
	thread->image = process.image;
	thread->pointer = (u64)__builtin_thread_pointer();
	me->hit = (struct hit){ &process.shared->settings, &process.target, thread, clock_now() };
	__atomic_signal_fence(__ATOMIC_SEQ_CST);
	self = me;
	pthread_setspecific(process.thread_key, me);
}

static void send_bypass(struct own_thread *me)
{
	if (process.bypass && __atomic_exchange_n(&process.bypass_sent_for, process.image, __ATOMIC_RELAXED) != process.image)
		send_note(&me->hit, WHAT_BYPASSED, 0, 0, process.bypass, 0);
}

/* Says that some of the process's code takes locks without the wrappers. Its forked children will say so too. */
static NOT_INLINED void report_bypass(u32 why)
{
	struct own_thread *me;

	process.bypass = why;
	if ((me = enter(CALL_OF(0), 0))) {
		send_bypass(me);
		leave(me);
	}
}

/* Tells the recorder of a thread that it has not heard of. */
static void announce_thread(struct own_thread *me)
{
	send_note(&me->hit, WHAT_THREAD, 0, 0, 0, 0);
	send_bypass(me);
	if (me->created_at) {
		me->hit.now = me->created_at;
		emit_event(&me->hit, TYPE_THREAD_START, KIND_NONE, 0, 0);
	}
}

/* The destructor of the thread's key. It puts itself off, since other destructors may still take locks. */
static void end_thread(void *state)
{
	struct own_thread *me = state;

	if (is_sandboxed)
		return;
	if (++me->exit_rounds < PTHREAD_DESTRUCTOR_ITERATIONS) {
		pthread_setspecific(process.thread_key, me);
		return;
	}
	me->busy_at = 0; /* It may have been cancelled in the middle of a hit. */
	if (enter(CALL_OF(0), 0)) {
		end_interrupted_wait(me);
		emit_event(&me->hit, TYPE_THREAD_EXIT, KIND_NONE, 0, 0);
		send_note(&me->hit, WHAT_THREAD_END, 0, 0, 0, 0);
		for (int ring = 0; ring < RINGS; ring++)
			close_writer(&me->writers[ring]);
	}
	self = ENDED_THREAD;
	__atomic_signal_fence(__ATOMIC_SEQ_CST);
	system_call(SYS_munmap, me, sizeof(*me));
}

static NOT_INLINED void begin_thread(struct own_thread *me)
{
	if (self || is_sandboxed) /* A signal handler may have come first. */
		return;
	me->stack.start = (u64)pthread_self() - me->stack.size; /* glibc keeps that struct at the top of the stack. */
	me->busy_at = ENTRY_SP();
	adopt_thread(me);
	announce_thread(me);
	leave(me);
}

static void *run_thread(void *state)
{
	struct own_thread *me = state;

	begin_thread(me);
	__attribute__((musttail)) return me->routine(me->argument);
}

/* Returns how much of a new thread's stack is sure to be there. Its thread-local variables take some. */
static u64 certain_stack_size(const pthread_attr_t *attributes)
{
	pthread_attr_t defaults;
	size_t size = 0;

	pthread_attr_init(&defaults);
	pthread_attr_getstacksize(attributes ?: &defaults, &size);
	pthread_attr_destroy(&defaults);
	return size / 2;
}

EXPORTED int pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*routine)(void *), void *argument)
{
	struct own_thread *creator = enter(CALL_OF(real.pthread_create), 0), *new = 0;
	int result;

	if (creator) {
		new = map_zeros(0, sizeof(*new));
		leave(creator);
	}
	if (!new)
		return REAL(pthread_create)(thread, attributes, routine, argument);
	new->routine = routine;
	new->argument = argument;
	new->created_at = creator->hit.now;
	new->stack.size = certain_stack_size(attributes);
	result = real.pthread_create(thread, attributes, run_thread, new);
	if (result)
		system_call(SYS_munmap, new, sizeof(*new));
	return result;
}

EXPORTED int pthread_join(pthread_t thread, void **value)
{
	struct call *call = CALL_OF(real.pthread_join);
	int result;

	if (!unforked)
		return REAL(pthread_join)(thread, value);
	begin_wait(call, (u8 *)thread + process.target.tid_offset, FUTEX_OP_WAIT_BITSET, 0, 0);
	result = real.pthread_join(thread, value);
	finish_wait(call, 0);
	return result;
}

EXPORTED void pthread_exit(void *value)
{
	observe(CALL_OF(real.pthread_exit), OP_THREAD_EXIT, 0, 0, 0);
	REAL(pthread_exit)(value);
	__builtin_unreachable();
}

/* The interpreter parks a thread with this, if it asks for the GIL during finalization. */
EXPORTED int pause(void)
{
	struct own_thread *me = enter(CALL_OF(real.pause), 0);

	if (me) {
		begin_step(&me->hit);
		if (check_finalizing(&me->hit))
			plan_teardown(&me->hit, TEARDOWN_PARKED);
		run_rare_step(me);
		leave(me);
	}
	return REAL(pause)();
}
