/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* System calls: futex waits, and the few others that tell of mappings, new threads and teardown. */
#pragma once

enum { FUTEX_OP_WAIT = 0, FUTEX_OP_LOCK_PI = 6, FUTEX_OP_WAIT_BITSET = 9, FUTEX_OP_LOCK_PI2 = 13 };
#define FUTEX_OP_MASK 127
#define TIMED_OUT -110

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
