/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Sends each watched call to its handler, whether a uprobe saw it or the preloaded library did. */
#pragma once

#include "balance.h"
#include "cpu.h"
#include "events.h"
#include "gil.h"
#include "gilscope.h"
#include "helpers.h"
#include "holds.h"
#include "initializers.h"
#include "labels.h"
#include "lifetimes.h"
#include "locks.h"
#include "memory.h"
#include "plan.h"
#include "pylocks.h"
#include "steps.h"

#define NEW_THREAD_STEPS 8 /* A thread that has made fewer steps than this is still starting. */
#define TYPE_INFO_NAME_OFFSET 8 /* The name in a std::type_info follows its vtable pointer. */

/* Handles the return from a request that could fail, and plans the ACQUIRE if the lock was taken. */
static __always_inline void on_result(struct hit *hit, u32 hint, u64 result, u64 argument)
{
	struct thread *thread = hit->thread;
	struct step *step = &thread->step;
	int success;

	if (thread->wanted_sp != step->entry_sp)
		return;
	thread->wanted_sp = 0;
	switch (thread->wanted_op) {
	case OP_LOCK_ACQUIRE:
	case OP_RLOCK_ACQUIRE:
		if (hint & HINT_IN_ARGUMENT)
			success = argument != 0;
		else /* A blocking acquire fails only by an exception, and _acquire_restore returns None. */
			success = thread->attempt.flags & FLAG_TRY ? result == hit->target->true_address : result != 0;
		break;
	case OP_GUARD_ACQUIRE: /* It returns 0 if another thread has run the initializer meanwhile. */
	case OP_PYTHREAD_ACQUIRE:
		success = (u32)result == 1;
		break;
	default:
		success = (u32)result == 0;
	}
	if (!success)
		return;
	plan_step(hit, TYPE_ACQUIRE, KIND_NONE, 0, 0, DO_EMIT | DO_HOLD);
	step->request = thread->attempt;
	step->request.since = hit->now;
	barrier();
	if (step->request.kind == KIND_GUARD)
		begin_initializer(hit, step->request.lock);
	else if (step->request.kind != KIND_MUTEX && step->request.kind != KIND_RWLOCK)
		took_python_lock(hit, step);
}

/* Returns an argument of a lock's method. In an inlined copy, `places` says where each one is. */
static __always_inline u64 argument(u64 *registers, u32 places, int index, u64 usual)
{
	u32 place = places >> 4 * index & 15;

	return place ? saved_register((u64)registers, place - 1) : usual;
}

/* Calls the handler for an `enum op`. */
static __always_inline void dispatch(struct hit *hit, u64 *registers, u32 op, u32 hint, u32 places)
{
	struct layout *layout = &hit->target->layout;
	struct thread *thread = hit->thread;
	u64 first = argument(registers, places, 0, registers[REG_ARG0]);

	switch (op) {
	case OP_MUTEX_LOCK:
	case OP_MUTEX_TRY:
		return on_mutex_lock(hit, op, first);
	case OP_MUTEX_UNLOCK:
		return on_mutex_unlock(hit, first);
	case OP_COND_SIGNAL:
		return on_cond_signal(hit, first);
	case OP_COND_WAIT:
		return on_cond_wait(hit, first, registers[REG_ARG1]);
	case OP_RESULT:
		return on_result(hit, hint, registers[REG_RESULT], first);
	case OP_LOCK_DEALLOC:
	case OP_RLOCK_DEALLOC:
	case OP_LOCK_REINIT:
	case OP_RLOCK_REINIT:
		first = lock_inside(layout, first, op == OP_RLOCK_DEALLOC || op == OP_RLOCK_REINIT);
		/* fall through */
	case OP_INIT:
	case OP_DESTROY:
		on_destroy(hit, first);
		barrier();
		if (op == OP_INIT)
			add_lock(hit, first, 1);
		else if (op != OP_DESTROY && layout->lock_mutex >= 0)
			note_vacancy(hit, first);
		return;
	case OP_DELETE:
		return on_delete(hit, first);
	case OP_IMPORT:
		return on_import(hit);
	case OP_RW_READ:
	case OP_RW_WRITE:
	case OP_RW_TRY_READ:
	case OP_RW_TRY_WRITE:
		return on_rwlock(hit, op, first);
	case OP_RW_UNLOCK:
	case OP_GUARD_RELEASE:
		return release_hold(hit, find_hold(thread, first), first,
				    op == OP_RW_UNLOCK ? KIND_RWLOCK : KIND_GUARD, 0);
	case OP_GUARD_ACQUIRE:
		plan_attempt(hit, op, KIND_GUARD, first, 0);
		return;
	case OP_ONCE:
		/* prune_holds() ends the hold, so OP_ONCE_DONE has nothing more to do. */
		thread->once_holds += thread->order.depth < MAX_HELD;
		plan_acquire(hit, KIND_ONCE, first, 0);
		begin_initializer(hit, first);
		return;
	case OP_SEM_TRIED:
		if (!(hint & HINT_SUCCEEDED) && (u32)registers[REG_RESULT])
			return;
		/* fall through */
	case OP_SEM_WAIT:
	case OP_SEM_TRY:
	case OP_PYTHREAD_TRIED:
		if (op != OP_PYTHREAD_TRIED)
			on_semaphore(hit, op, hint, first);
		else if (is_zero_flag_set(registers))
			request_python_lock(hit, op, KIND_PY_THREAD, first, FLAG_TRY, 0);
		barrier();
		if ((op == OP_SEM_TRIED || op == OP_PYTHREAD_TRIED) && thread->step.actions) {
			thread->wanted_sp = 0;
			thread->step.actions |= DO_EMIT | DO_HOLD;
			took_python_lock(hit, &thread->step);
		}
		return;
	case OP_LOCK_ACQUIRE:
	case OP_RLOCK_ACQUIRE:
		return on_acquire(hit, op, first,
				  acquire_blocks(hit, hint, argument(registers, places, 1, registers[REG_ARG1]),
						 argument(registers, places, 2, registers[REG_ARG2]),
						 argument(registers, places, 3, registers[REG_ARG3])) ? 0 : FLAG_TRY);
	case OP_PYTHREAD_ACQUIRE: {
		u64 wait = hint & HINT_TRY ? 0 : registers[REG_ARG1];

		if (hint & HINT_ONLY_TRIES && (wait || (u32)registers[REG_ARG2]))
			return;
		if (hint & HINT_ONLY_KNOWN_LOCKS && !has_birth(known_lock(hit, first)))
			return;
		check_acquire(hit, first);
		barrier();
		return request_python_lock(hit, op, KIND_PY_THREAD, first,
					   (hint & HINT_TIMEOUT ? (s64)wait < 0 : (u32)wait != 0) ? 0 : FLAG_TRY,
					   hint & HINT_TIMEOUT && (s64)wait > 0);
	}
	case OP_RLOCK_RELEASE:
	case OP_RLOCK_RELEASE_ALL:
		if (!owns_rlock(hit, first) || (op == OP_RLOCK_RELEASE && read_u64(first + layout->rlock_count)))
			return;
		/* fall through */
	case OP_LOCK_RELEASE:
		first += op == OP_LOCK_RELEASE ? layout->lock_mutex : layout->rlock_mutex;
		/* fall through */
	case OP_PYTHREAD_RELEASE:
		check_release(hit, first);
		barrier();
		/* fall through */
	case OP_SEM_POST:
		return release_python_lock(hit, first);
	case OP_ENSURE:
		return on_gilstate(hit, TYPE_ENSURE, TEARDOWN_ENSURE);
	case OP_ENSURE_RELEASE:
		return on_gilstate(hit, TYPE_ENSURE_RELEASE, TEARDOWN_RELEASE);
	case OP_THREAD_EXIT:
		return on_pthread_exit(hit, return_address(registers, thread->step.entry_sp));
	case OP_THROW:
		plan_rare_event(hit, TYPE_THROW, 0, 0)->text = read_u64(registers[REG_ARG1] + TYPE_INFO_NAME_OFFSET);
		return;
	case OP_STOP_WORLD:
		plan_step(hit, TYPE_ACQUIRE, KIND_WORLD, first, 0, DO_SITE | DO_DEEP_SITE | DO_EMIT);
		return;
	case OP_START_WORLD:
		return emit_event(hit, TYPE_RELEASE, KIND_WORLD, first, 0);
	case OP_SUSPEND:
		return on_critical_section(hit, TYPE_SUSPEND, first);
	case OP_RESUME:
		return on_critical_section(hit, TYPE_RESUME, first);
	case OP_WARN_FORMAT:
		return on_warning(hit, registers[REG_ARG2], registers[REG_ARG3]);
	case OP_MESSAGE:
		return on_message(hit, first);
	case OP_SIGACTION: /* Finalization restores the signal handlers early on. */
		check_finalizing(hit);
		return;
	case OP_NATIVE_ID:
		/* A new Thread asks for it at once, and may never wait or let go of the GIL. */
		thread->step.actions = DO_NAME;
		/* On 3.15, the thread's base frame makes an earlier step read the name too soon. */
		if (thread->steps < NEW_THREAD_STEPS)
			thread->next_name_step = 0;
	}
}

/* Brings the thread's held set up to date, before a call with this op and this first argument is handled. */
static __always_inline void begin_call(struct hit *hit, u32 op, u64 first)
{
	begin_step(hit);
	barrier();
	finish_relock(hit);
	barrier();
	if (op == OP_GUARD_RELEASE || op == OP_ONCE_DONE)
		end_initializer(hit, op == OP_GUARD_RELEASE ? first : 0);
	barrier();
	prune_holds(hit);
	barrier();
	make_room_for_hold(hit);
}

/* Handles a call, once begin_call() has run and the step has its stack pointers. */
static __always_inline void handle_call(struct hit *hit, u64 *registers, u32 op, u32 hint, u32 places)
{
	struct step *step = &hit->thread->step;

	dispatch(hit, registers, op, hint, places);
	barrier();
	if (step->actions & DO_SITE)
		step->ip = return_address(registers, step->entry_sp);
	run_step(hit, 0);
}
