/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* The uprobes: one program, which a cookie tells what was hit. */
#pragma once

#define HITS_A_FLUSH 32

INLINE void count_hit(struct thread *thread, u32 weight)
{
	struct process *process;

	thread->hits += weight;
	if (thread->hits < HITS_A_FLUSH)
		return;
	process = find_process(&thread->pid);
	if (process)
		__sync_fetch_and_add(&process->hits, thread->hits);
	thread->hits = 0;
}

INLINE void dispatch(struct here *here, u64 *registers, u32 op, u32 hint)
{
	struct layout *layout = &here->target->layout;
	struct thread *thread = here->thread;
	u64 first = registers[R_ARG0];

	switch (op) {
	case OP_MUTEX_LOCK:
	case OP_MUTEX_TRY:
		return on_mutex_lock(here, op, first);
	case OP_MUTEX_UNLOCK:
		return on_mutex_unlock(here, first);
	case OP_COND_SIGNAL:
		return on_cond_signal(here, first);
	case OP_COND_WAIT:
		return on_cond_wait(here, first, registers[R_ARG1]);
	case OP_RESULT:
		return on_result(here, hint, registers[R_RESULT], first);
	case OP_INIT:
		new_lock(here, first);
		return;
	case OP_LOCK_DEALLOC:
	case OP_RLOCK_DEALLOC:
		first += op == OP_LOCK_DEALLOC ? layout->lock_mutex : layout->rlock_mutex;
		/* fall through */
	case OP_DESTROY:
		return on_destroy(here, first);
	case OP_RW_READ:
	case OP_RW_WRITE:
	case OP_RW_TRY_READ:
	case OP_RW_TRY_WRITE:
		return on_rwlock(here, op, first);
	case OP_RW_UNLOCK:
	case OP_GUARD_RELEASE:
		return release(here, find_hold(thread, first), first, op == OP_RW_UNLOCK ? KIND_RWLOCK : KIND_GUARD, 0);
	case OP_GUARD_ACQUIRE:
		plan_attempt(here, op, KIND_GUARD, first, 0);
		return;
	case OP_ONCE:
		/* prune_holds ends the hold, so OP_ONCE_DONE has nothing more to do. */
		thread->onces += thread->order.depth < MAX_HELD;
		plan_acquire(here, KIND_ONCE, first, 0);
		return;
	case OP_SEM_TRIED:
		if ((u32)registers[R_RESULT])
			return;
		/* fall through */
	case OP_SEM_WAIT:
	case OP_SEM_TRY:
		on_semaphore(here, op, first);
		FORGET();
		if (op == OP_SEM_TRIED && thread->step.todo) {
			thread->wanted_sp = 0;
			thread->step.todo |= TODO_EMIT | TODO_HOLD;
			took_python_lock(here, &thread->step);
		}
		return;
	case OP_LOCK_ACQUIRE:
	case OP_RLOCK_ACQUIRE:
		return on_acquire(here, op, first,
				  blocks(here, hint, registers[R_ARG1], registers[R_ARG2], registers[R_ARG3]) ? 0 : FLAG_TRY);
	case OP_PYTHREAD_ACQUIRE: {
		u64 wait = registers[R_ARG1];

		return request_python_lock(here, op, KIND_PY_THREAD, first,
					   (hint & HINT_TIMEOUT ? (s64)wait < 0 : (u32)wait != 0) ? 0 : FLAG_TRY);
	}
	case OP_RLOCK_RELEASE:
	case OP_RLOCK_RELEASE_ALL:
		if (!owns_rlock(here, first) || (op == OP_RLOCK_RELEASE && user64(first + layout->rlock_count)))
			return;
		/* fall through */
	case OP_LOCK_RELEASE:
		first += op == OP_LOCK_RELEASE ? layout->lock_mutex : layout->rlock_mutex;
		/* fall through */
	case OP_SEM_POST:
	case OP_PYTHREAD_RELEASE:
		return release_python_lock(here, first);
	case OP_ENSURE:
		return on_gilstate(here, TYPE_ENSURE, TEARDOWN_ENSURE);
	case OP_ENSURE_RELEASE:
		return on_gilstate(here, TYPE_ENSURE_RELEASE, TEARDOWN_RELEASE);
	case OP_THREAD_EXIT:
		return on_pthread_exit(here, return_address(registers, thread->step.entry_sp));
	case OP_THROW:
		/* std::type_info's name follows its vtable pointer. */
		plan_mark(here, TYPE_THROW, 0, 0)->text = user64(registers[R_ARG1] + 8);
		return;
	case OP_STOP_WORLD:
		plan(here, TYPE_ACQUIRE, KIND_WORLD, first, 0, TODO_SITE | TODO_DEEP | TODO_EMIT);
		return;
	case OP_START_WORLD:
		return emit(here, TYPE_RELEASE, KIND_WORLD, first, 0);
	case OP_SUSPEND:
		return on_section(here, TYPE_SUSPEND, first);
	case OP_RESUME:
		return on_section(here, TYPE_RESUME, first);
	case OP_WARN_FORMAT:
		return on_warning(here, registers[R_ARG2], registers[R_ARG3]);
	}
}

INLINE int handle_uprobe(u64 *registers)
{
	union {
		u64 word;
		struct cookie fields;
	} cookie = { attach_cookie(registers) };
	struct here here;
	struct step *step;

	if (!enter_thread(&here))
		return 0;
	count_hit(here.thread, 1 + cookie.fields.stepped * (STEPPED_WEIGHT - 1));
	/* Half of all hits, in most programs. The GIL's unlocks tell us all that we need. */
	if (cookie.fields.op == OP_MUTEX_LOCK && registers[R_ARG0] - here.thread->near_gil < GIL_END)
		return 0;
	if (!enter_target(&here))
		return 0;
	/* Probes of a window that has closed, of the image before an exec, or of a vfork's parent. */
	if (cookie.fields.token != here.target->window && cookie.fields.token != here.target->attachment)
		return 0;
	enter_window(&here);
	FORGET();
	finish_relock(&here);
	FORGET();
	prune_holds(&here);
	step = &here.thread->step;
	step->sp = registers[R_SP];
	step->bp = registers[R_BP];
	step->entry_sp = registers[R_SP] + 8 * cookie.fields.pushed;
	FORGET();
	dispatch(&here, registers, cookie.fields.op, cookie.fields.hint);
	FORGET();
	if (step->todo & TODO_SITE)
		step->ip = return_address(registers, step->entry_sp);
	finish(&here, 0);
	return 0;
}
