/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * The uprobes, the futex waits and the timer. A handler only plans a step; finish() then does the dear
 * part, so that it is compiled and verified once for each program.
 */
#pragma once

#define SAMPLE_PERIOD 1000000
#define NEW_SAMPLE_PERIOD 5000000 /* after one that needed a capture */
#define STARVED_FOR 12000000
#define HITS_A_FLUSH 32

enum { FUTEX_OP_WAIT = 0, FUTEX_OP_LOCK_PI = 6, FUTEX_OP_WAIT_BITSET = 9, FUTEX_OP_LOCK_PI2 = 13 };
#define FUTEX_OP_MASK 127
#define TIMED_OUT -110

/* Nothing that a thread did in one window is carried into the next. */
INLINE void enter_window(struct here *here)
{
	struct thread *thread = here->thread;

	here->now = now_ns();
	thread->step.todo = 0;
	if (thread->window == here->target->window && thread->window)
		return;
	thread->window = here->target->window;
	thread->order.depth = thread->excess = thread->onces = thread->waits_for_gil = 0;
	thread->held_hash = thread->site_hash = thread->wanted_sp = thread->intent = thread->cond = 0;
	thread->wanted.lock = 0;
	look_at_gil(here);
}

/* A waiter shares the holder's memory, so it can read where the holder is, at no cost to the holder. */
INLINE void sample_holder(struct here *here, struct step *step)
{
	struct target *target = here->target;
	struct gil_state gil = read_gil(here, here->thread->near_gil);

	step->todo = 0;
	if (gil.locked != 1)
		return;
	step->type = TYPE_SAMPLE;
	step->todo = TODO_DEEP | TODO_SAMPLE;
	step->tstate = gil.last_holder;
	step->ns_tid = native_id_of(target, gil.last_holder);
	step->request.site = hash_python(target, step, gil.last_holder, here->thread->image) | 1;
	target->next_sample = here->now + SAMPLE_PERIOD;
	if (!find_seen(&step->request.site)) {
		step->todo |= TODO_CAPTURE;
		target->next_sample = here->now + NEW_SAMPLE_PERIOD;
	}
}

/* A thread may live for less time than the recorder needs to look, and it may rename itself. */
INLINE void read_name_when_due(struct here *here, struct step *step)
{
	struct thread *thread = here->thread;

	if (++thread->steps < thread->name_at)
		return;
	step->tstate = own_tstate(here);
	if (!top_frame(&here->target->layout, step->tstate) && thread->steps < 64)
		return;
	thread->name_at = thread->steps < (1 << 14) ? thread->steps * 8 : thread->steps + (1 << 16);
	step->request.site = 0;
	step->ns_tid = thread->ns_tid;
	step->todo = step->tstate ? TODO_CAPTURE : 0;
}

INLINE void finish(struct here *here, const int may_sample)
{
	struct thread *thread = here->thread;
	struct step *step = &thread->step;
	struct hold *request = &step->request;

	FORGET();
	if (!step->todo)
		return;
	if (step->todo & TODO_SITE) {
		request->site = site_of(here, step);
		if (!find_seen(&request->site) && is_news(here, step))
			step->todo |= TODO_CAPTURE | TODO_NATIVE;
	}
	FORGET();
	if (step->todo & TODO_ORDER)
		send_order(here, request);
	FORGET();
	if (step->todo & TODO_EMIT)
		emit_for(here, thread->tid, step->type, request->kind, request->lock, request->site, step->arg,
			 request->flags);
	if (step->todo & TODO_HOLD)
		push_hold(here, request);
	if (step->todo & TODO_WANT)
		thread->wanted = *request;
	FORGET();
	if (step->todo & TODO_CAPTURE)
		step->todo &= ~TODO_SAMPLE; /* one capture a hit */
	else if (may_sample && step->todo & TODO_SAMPLE)
		sample_holder(here, step);
	else
		read_name_when_due(here, step);
	FORGET();
	if (step->todo & TODO_CAPTURE)
		send_capture(here, step);
	FORGET();
	if (may_sample && step->todo & TODO_SAMPLE)
		emit_for(here, thread->tid, TYPE_SAMPLE, KIND_GIL, thread->near_gil, request->site, step->ns_tid,
			 thread->polls > 1 ? FLAG_TIMED_OUT : 0);
}

/* ---- Uprobes ---- */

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

/* ---- Futex waits ---- */

INLINE void wait_for_gil(struct here *here, u64 address, int timed)
{
	struct thread *thread = here->thread;
	struct target *target = here->target;
	u64 gil = thread->near_gil;
	struct gil_state state;
	/* take_gil's own wait. The others are on the GIL's mutexes, or drop_gil's for the next holder. */
	int polls = timed && address - cond_of(here, gil) < COND_SIZE;
	u32 sample = polls && here->now >= target->next_sample ? TODO_SAMPLE : 0;
	struct step *step;

	if (thread->order.gil.lock)
		return;
	state = read_gil(here, gil);
	if (polls) {
		thread->polls = state.switch_number == thread->switch_number ? thread->polls + 1 : 0;
		thread->switch_number = state.switch_number;
		if (thread->polls > 1) {
			target->starved = here->now;
			target->starved_gil = gil;
		}
	}
	step = plan(here, TYPE_WAIT, KIND_GIL, gil, 0, sample);
	if (thread->waits_for_gil)
		return;
	step->todo |= TODO_SITE | TODO_EMIT;
	if (target->level == LEVEL_WAITS && state.locked == 1)
		step->arg = native_id_of(target, state.last_holder);
	if (polls && target->level > LEVEL_WAITS) {
		thread->waits_for_gil = 1;
	} else {
		thread->futex_lock = gil;
		thread->futex_kind = KIND_GIL;
	}
}

/*
 * A thread that waits for a PyMutex sleeps on a semaphore in a wait_entry on its own stack
 * (Python/parking_lot.c). The lock's address comes before it, and a list node after.
 */
INLINE u64 parked_on(struct here *here, u64 address)
{
	u64 node = address + 32;

	if (here->target->parking_lot && address - here->thread->step.sp < OWN_STACK && user64(user64(node) + 8) == node)
		return user64(address - 8);
	return address;
}

INLINE void wait_for_lock(struct here *here, u64 address, int timed)
{
	struct thread *thread = here->thread;
	struct hold *wanted = &thread->wanted;
	struct step *step = plan(here, TYPE_WAIT, KIND_FUTEX, address, timed ? FLAG_TRY : 0,
				 TODO_SITE | TODO_DEEP | TODO_EMIT);
	struct hold *request = &step->request;
	struct lock *lock = known_lock(here, address);
	struct mutex_state mutex;

	request->lock = tagged(address, lock);
	if (address - thread->cond < COND_SIZE && (step->futex_op & FUTEX_OP_MASK) == FUTEX_OP_WAIT_BITSET) {
		request->lock = thread->cond;
		request->kind = KIND_IDLE;
		/* The wake-up was not for this thread, so it never asked for its mutex. */
		if (thread->relocking)
			emit(here, TYPE_RELEASE, KIND_MUTEX, wanted->lock, FLAG_CONDITION);
		thread->relocking = 0;
	} else if (address - (wanted->lock & ADDRESS_MASK) < (wanted->kind == KIND_RWLOCK ? RWLOCK_SIZE : 1)) {
		request->lock = wanted->lock;
		request->flags |= wanted->flags & FLAG_SHARED;
		/* A bare semaphore that nobody was seen to take may be anything: leave it to the stack. */
		if (wanted->kind != KIND_PY_THREAD || (lock && lock->holder))
			request->kind = wanted->kind;
		if (wanted->kind == KIND_MUTEX) {
			request->site = wanted->site;
			step->todo = TODO_EMIT;
		}
	}
	FORGET();
	/* 2 is a contended glibc lock. Only a pthread_mutex_t has these fields, so they must look right. */
	if (step->futex_value == 2 && !read_user(&mutex, sizeof(mutex), address) && mutex.users - 1 < 4096 &&
	    mutex.kind < 1024 && mutex.owner < (1 << 22))
		step->arg = mutex.owner;
	thread->futex_lock = request->lock;
	thread->futex_kind = request->kind;
}

INLINE void locate_step(struct step *step, u64 registers)
{
	step->ip = saved_register(registers, R_IP);
	step->sp = saved_register(registers, R_SP);
	step->bp = saved_register(registers, R_BP);
}

INLINE int handle_sys_enter(u64 registers, u64 number)
{
	struct here here;
	struct step *step;
	u64 first, saved[R_WANTED];
	u32 op;

	if (number != SYS_FUTEX && number != SYS_OPENAT && number != SYS_MMAP && number != SYS_SIGACTION &&
	    number != SYS_PAUSE && number != SYS_GETTID)
		return 0;
	read_kernel(saved, sizeof(saved), registers);
	first = saved[R_ARG0];
	op = saved[R_ARG1] & FUTEX_OP_MASK;
	if (number == SYS_FUTEX && op != FUTEX_OP_WAIT && op != FUTEX_OP_WAIT_BITSET && op != FUTEX_OP_LOCK_PI &&
	    op != FUTEX_OP_LOCK_PI2)
		return 0;
	if (!enter_thread(&here))
		return 0;
	switch (number) {
	case SYS_OPENAT:
		here.thread->opened = saved[R_ARG1];
		return 0;
	case SYS_MMAP:
		if (saved[R_ARG2] & 4 /* PROT_EXEC */ && !(saved[R_SYS3] & 0x20) /* MAP_ANONYMOUS */) {
			here.thread->map_length = saved[R_ARG1];
			here.thread->map_offset = saved[R_SYS5];
		}
		return 0;
	}
	if (!enter_target(&here))
		return 0;
	step = &here.thread->step;
	step->futex_op = saved[R_ARG1];
	step->futex_value = saved[R_ARG2];
#if defined(GILSCOPE_x86_64)
	step->ip = saved[R_IP];
	step->sp = saved[R_SP];
	step->bp = saved[R_BP];
#else
	locate_step(step, registers);
#endif
	enter_window(&here);
	FORGET();
	if (number == SYS_FUTEX) {
		if (inside_gil(&here, first))
			wait_for_gil(&here, first, saved[R_SYS3] != 0);
		else
			wait_for_lock(&here, parked_on(&here, first), saved[R_SYS3] != 0);
	} else if (number == SYS_GETTID) {
		/* A new Thread asks for its native id at once, and may never wait or let go of the GIL. */
		step->todo = TODO_NAME;
		if (here.thread->steps < 8) /* 3.15's base frame made an earlier step look like the time for it */
			here.thread->name_at = 0;
	} else if (finalizing(&here) /* which puts the signal handlers back early on */ && number == SYS_PAUSE) {
#if defined(GILSCOPE_aarch64)
		if (saved[R_ARG1] || saved[R_ARG2])
			return 0;
#endif
		plan_teardown(&here, TEARDOWN_PARKED);
	}
	finish(&here, 1);
	return 0;
}

INLINE void futex_returned(struct here *here, s64 result)
{
	struct thread *thread = here->thread;

	here->now = now_ns();
	emit(here, TYPE_WOKEN, thread->futex_kind, thread->futex_lock, result == TIMED_OUT ? FLAG_TIMED_OUT : 0);
	if (thread->cond == thread->futex_lock && enter_target(here) && thread->window == here->target->window)
		start_relock(here);
	thread->futex_lock = 0;
}

/* ---- Signals and the timer ---- */

#define CRASH_SIGNALS (1 << 4 | 1 << 5 | 1 << 6 | 1 << 7 | 1 << 8 | 1 << 11 | 1U << 31) /* ILL to FPE, SEGV, SYS */

INLINE int handle_signal(u64 number, u64 action)
{
	struct here here;
	u64 handler;

	if (number > 31 || !(CRASH_SIGNALS >> number & 1) || !enter_thread(&here) || !enter_target(&here))
		return 0;
	handler = kernel64(action);
	if (handler == 1) /* SIG_IGN */
		return 0;
	enter_window(&here);
	finalizing(&here);
	locate_step(plan_mark(&here, TYPE_SIGNAL, number, handler ? 0 : FLAG_FATAL), user_registers(current_task_typed()));
	finish(&here, 0);
	return 0;
}

/* Waiters can't see the holder's native frames, so a timer takes those while the GIL is hogged. */
INLINE int handle_timer(void)
{
	struct here here;
	struct step *step;
	struct gil_state gil;

	if (!enter_thread(&here) || !enter_target(&here))
		return 0;
	here.now = now_ns();
	if (here.now - here.target->starved > STARVED_FOR)
		return 0;
	gil = read_gil(&here, here.target->starved_gil);
	if (gil.locked != 1 || native_id_of(here.target, gil.last_holder) != here.thread->ns_tid)
		return 0;
	step = &here.thread->sample;
	locate_step(step, user_registers(current_task_typed()));
	step->type = TYPE_SAMPLE;
	step->todo = TODO_DEEP | TODO_NATIVE;
	step->tstate = gil.last_holder;
	step->ns_tid = here.thread->ns_tid;
	step->request.site =
		hash_python(here.target, step, step->tstate, mix(mix(here.thread->image, step->sp), step->ip >> 8)) | 1;
	FORGET();
	if (!find_seen(&step->request.site))
		send_capture(&here, step);
	emit_for(&here, here.thread->tid, TYPE_SAMPLE, KIND_GIL, here.target->starved_gil, step->request.site,
		 step->ns_tid, FLAG_HOLDS_GIL);
	return 0;
}
