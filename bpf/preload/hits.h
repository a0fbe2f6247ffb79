/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Runs the shared rules for a call that a wrapper has seen, as a probe would at the real function's entry. */
#pragma once

#include "delays.h"
#include "frames.h"
#include "reads.h"
#include "rings.h"
#include "state.h"

#include "../calls.h"
#include "../steps.h"
#include "../waits.h"

#define FUTEX_PRIVATE 128
#define FUTEX_REALTIME 256

/* A wrapper's call, as it would look on entry to the real function. */
struct call {
	u64 function;
	u64 sp;
	u64 bp;
	u64 link; /* the return address */
};

#if defined(GILSCOPE_x86_64)
#define ENTRY_SP() ((u64)__builtin_frame_address(0) + WORD_BYTES)
#else
#define ENTRY_SP() ((u64)__builtin_sponentry())
#endif
#define CALL_OF(function) \
	(&(struct call){ (u64)(function), ENTRY_SP(), *(u64 *)__builtin_frame_address(0), (u64)__builtin_return_address(0) })

static struct own_thread *prepare_thread(u64 sp);

/* Marks the thread as busy, so that a signal handler which interrupts the hit goes unseen. */
static __always_inline void begin_hit(struct own_thread *me, u64 sp)
{
	me->busy_at = sp;
	__atomic_signal_fence(__ATOMIC_SEQ_CST);
	me->object_page = me->live_stack.size = me->may_read_python = me->has_copies = 0;
}

/* Begins a hit, and returns the thread, or 0 if this call goes unseen. `object` is what the real function uses. */
static __always_inline struct own_thread *enter(struct call *call, const void *object)
{
	struct own_thread *me = self;
	u64 sp = call->sp;

	if (!unforked)
		return 0;
	if (unlikely(load_acquire(unforked->status) != STATUS_WATCHING || process.shared->stopped || !has_self(me) ||
		     me->busy_at) &&
	    !(me = prepare_thread(sp)))
		return 0;
	begin_hit(me, sp);
	me->object_page = object ? page_of((u64)object) | 1 : 0;
	me->live_stack.start = sp;
	me->live_stack.size = is_within(me->stack, sp, 1) ? me->stack.start + me->stack.size - sp : -sp % PAGE_BYTES;
	me->registers[REG_IP] = call->function;
	me->registers[REG_SP] = me->thread.step.sp = me->thread.step.entry_sp = sp;
	me->registers[REG_BP] = me->thread.step.bp = call->bp;
#if defined(GILSCOPE_aarch64)
	me->registers[REG_LINK] = call->link;
#endif
	me->thread.step.ip = call->link;
	me->hit.now = clock_now();
	return me;
}

static __always_inline void leave(struct own_thread *me)
{
	publish(&me->writers[RING_EVENTS]);
	if (unlikely(me->writers[RING_CAPTURES].chunk || me->held_back))
		close_captures(me);
	__atomic_signal_fence(__ATOMIC_SEQ_CST);
	me->busy_at = 0;
}

/* Ends a wait whose wrapper has not returned: it was cancelled, or it runs a signal handler or an initializer. */
static __always_inline void end_interrupted_wait(struct own_thread *me)
{
	if (unlikely(me->thread.wait_kind)) {
		me->thread.waker = UNKNOWN_WAKER;
		end_wait(&me->hit);
		me->blocked_since = 0;
	}
}

/* Ends the holds of mutexes that were unlocked without a wrapper. */
static NOT_INLINED void end_unseen_holds(struct own_thread *me)
{
	for (u32 i = me->thread.order.depth; i--;) {
		struct hold *hold = &me->thread.held[i];

		if (hold->kind == KIND_MUTEX && !still_held(&me->hit, hold))
			release_hold(&me->hit, hold, hold->lock & ADDRESS_MASK, KIND_MUTEX, 0);
	}
}

/* Handles a call in a hit that has begun. Any arguments after the first are in the thread's registers already. */
static __always_inline void handle(struct own_thread *me, u32 op, u32 hint, u64 first)
{
	end_interrupted_wait(me);
	begin_call(&me->hit, op, first);
	if (unlikely(process.bypass))
		end_unseen_holds(me);
	if (op != OP_MUTEX_UNLOCK && op != OP_DELETE)
		trust_python(me);
	me->registers[REG_ARG0] = first;
	handle_call(&me->hit, me->registers, op, hint, 0);
}

/* The same, for the calls that are too rare to be worth a copy of their own. */
static NOT_INLINED void handle_any(struct own_thread *me, u32 op, u32 hint, u64 first)
{
	handle(me, op, hint, first);
}

static __always_inline int watches(u32 op)
{
	return unforked && (op < OP_MUTEX_LOCK || process.target.level != LEVEL_GIL);
}

/* Handles a call whose first argument is `object`, which the real function is sure to use, or 0. */
static NOT_INLINED void observe(struct call *call, u32 op, u32 hint, const void *object, u64 second)
{
	struct own_thread *me = watches(op) ? enter(call, object) : 0;

	if (!me)
		return;
	me->registers[REG_ARG1] = second;
	handle_any(me, op, hint, (u64)object);
	leave(me);
}

/* Handles the return of a request that could fail, and returns its result. */
static NOT_INLINED u64 observe_result(struct call *call, u64 result)
{
	struct own_thread *me = watches(OP_MUTEX_TRY) ? enter(call, 0) : 0;

	if (me) {
		me->registers[REG_RESULT] = result;
		handle_any(me, OP_RESULT, 0, result); /* On arm64, the result is in the first argument's register. */
		leave(me);
	}
	return result;
}

/* Runs the step of an event that is rare, and that its caller has planned. */
static NOT_INLINED void run_rare_step(struct own_thread *me)
{
	run_step(&me->hit, 0);
}

/* Says that the thread is about to block, with the arguments of the futex call that it will make. */
static NOT_INLINED void begin_wait(struct call *call, const void *address, u32 op, u32 value, int is_timed)
{
	struct own_thread *me = enter(call, 0);
	struct step *step;

	if (!me)
		return;
	end_interrupted_wait(me);
	begin_step(&me->hit);
	step = &me->thread.step;
	step->call = SYS_FUTEX;
	step->arguments[0] = (u64)address;
	step->arguments[1] = op;
	step->arguments[2] = value;
	step->arguments[3] = is_timed;
	step->arg = 0;
	forget_dropped_sites();
	wait_on_futex(&me->hit);
	trust_python(me);
	note_wait(me, step->arg);
	run_step(&me->hit, 1);
	leave(me);
}

/* Says that the thread's wait is over. Who ended it can't be seen from here. */
static NOT_INLINED void finish_wait(struct call *call, int timed_out)
{
	struct own_thread *me = self;

	if (!has_self(me) || me->busy_at)
		return;
	me->thread.waker = timed_out ? 0 : UNKNOWN_WAKER;
	if (me->thread.wait_kind && enter(call, 0)) {
		if (me->thread.wait_kind) /* Entering clears it, if a signal handler has forked. */
			end_wait(&me->hit);
		if (me->blocked_since)
			end_blocked_wait(me);
		leave(me);
	}
}
