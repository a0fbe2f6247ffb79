/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * The GIL, seen from libc. take_gil and drop_gil are inlined, cloned and unnamed from build to build,
 * but every copy makes the same calls on the same fields of the GIL's struct.
 */
#pragma once

/* From the struct's `cond`, in every version. */
#define GIL_INTERVAL -32
#define GIL_LAST_HOLDER -24
#define GIL_MUTEX COND_SIZE
#define GIL_SWITCH_COND (GIL_MUTEX + MUTEX_SIZE)
#define GIL_SWITCH_MUTEX (GIL_SWITCH_COND + COND_SIZE)
#define GIL_END (GIL_SWITCH_MUTEX + MUTEX_SIZE)

#define MUTEX_OWNER 8
#define COND_SIZE 48

struct gil_state {
	u64 last_holder;
	s32 locked;
	u64 switch_number;
};

INLINE u64 cond_of(struct here *here, u64 gil)
{
	return gil + here->target->layout.gil_cond;
}

INLINE struct gil_state read_gil(struct here *here, u64 gil)
{
	struct gil_state state;

	read_user(&state, sizeof(state), cond_of(here, gil) + GIL_LAST_HOLDER);
	return state;
}

INLINE int inside_gil(struct here *here, u64 address)
{
	return address - cond_of(here, here->thread->near_gil) < GIL_END;
}

/* From 3.12 each GIL lies inside an interpreter, which points back to it. */
INLINE int adopt_gil(struct here *here, u64 cond)
{
	struct layout *layout = &here->target->layout;
	u64 gil = cond - layout->gil_cond;

	if (layout->interp_own_gil < 0 || user64(gil - layout->interp_own_gil + layout->interp_gil_pointer) != gil)
		return 0;
	here->thread->near_gil = gil;
	return 1;
}

INLINE int owns_gil_mutex(struct here *here)
{
	return user32(cond_of(here, here->thread->near_gil) + GIL_MUTEX + MUTEX_OWNER) == here->thread->ns_tid;
}

/* Where no probe has followed the GIL, read whether this thread has it. */
INLINE void look_at_gil(struct here *here)
{
	struct layout *layout = &here->target->layout;
	struct thread *thread = here->thread;
	struct gil_state state;

	thread->order.gil.lock = 0;
	if (layout->runtime_gil >= 0) {
		thread->near_gil = here->target->runtime + layout->runtime_gil;
	} else {
		u64 tstate = bound_tstate(here);

		if (tstate)
			thread->near_gil = user64(user64(tstate + layout->tstate_interp) + layout->interp_gil_pointer);
		if (!thread->near_gil)
			return;
	}
	state = read_gil(here, thread->near_gil);
	if (state.locked != 1 || user64(state.last_holder + layout->tstate_thread_id) != pthread_self(here))
		return;
	thread->tstate = state.last_holder;
	thread->order.gil.lock = thread->near_gil;
	thread->order.gil.since = here->now;
}

/* Whether finalization has begun. The first thread to notice says so. */
INLINE int finalizing(struct here *here)
{
	struct target *target = here->target;
	u64 tstate = user64(target->runtime + target->layout.runtime_finalizing);

	if (!tstate) {
		target->finalizer = 0; /* an embedder may initialize Python again */
		return 0;
	}
	if (!target->finalizer) {
		target->finalizer = user64(tstate + target->layout.tstate_thread_id) | 1;
		emit(here, TYPE_FINALIZE, KIND_NONE, 0, 0);
	}
	return 1;
}

INLINE void plan_teardown(struct here *here, u32 reason)
{
	plan_mark(here, TYPE_TEARDOWN, reason, bound_tstate(here) ? 0 : FLAG_NO_THREAD_STATE);
}

INLINE int intrudes_on_teardown(struct here *here)
{
	return finalizing(here) && here->target->finalizer != (pthread_self(here) | 1);
}

INLINE void took_gil(struct here *here)
{
	struct thread *thread = here->thread;
	u64 gil = thread->near_gil;

	/* Locks that it holds now were held while it asked for the GIL. */
	thread->order.gil.lock = 0;
	if (thread->order.depth)
		plan(here, TYPE_ACQUIRE, KIND_GIL, gil, 0, TODO_SITE | TODO_ORDER | TODO_EMIT);
	else
		plan(here, TYPE_ACQUIRE, KIND_GIL, gil, 0, TODO_EMIT);
	thread->tstate = user64(cond_of(here, gil) + GIL_LAST_HOLDER);
	thread->order.gil.lock = gil;
	thread->order.gil.since = here->now;
	thread->waits_for_gil = 0;
	thread->polls = 0;
	if (here->target->finalizer && intrudes_on_teardown(here)) {
		emit(here, TYPE_ACQUIRE, KIND_GIL, gil, 0);
		plan_teardown(here, TEARDOWN_ASKED);
	}
}

INLINE void dropped_gil(struct here *here)
{
	struct thread *thread = here->thread;

	thread->order.gil.lock = 0;
	plan(here, TYPE_RELEASE, KIND_GIL, thread->near_gil, 0, TODO_EMIT);
}

/*
 * Level gil: take_gil signals switch_cond and drop_gil signals cond, once each, under the GIL's mutex.
 * glibc also signals a cond itself when a waiter times out, but without the mutex.
 */
INLINE void on_cond_signal(struct here *here, u64 cond)
{
	u64 field;

	if (!inside_gil(here, cond) && !adopt_gil(here, cond - GIL_SWITCH_COND))
		return;
	if (!owns_gil_mutex(here))
		return;
	field = cond - cond_of(here, here->thread->near_gil);
	if (field == GIL_SWITCH_COND)
		took_gil(here);
	else if (here->thread->order.gil.lock)
		dropped_gil(here);
}

/*
 * Level locks: the GIL's mutexes trap anyway, so they serve instead. take_gil alone unlocks switch_mutex
 * while it has the other. A few functions besides drop_gil take the other with the GIL held.
 */
INLINE void on_gil_unlock(struct here *here, u64 mutex)
{
	struct thread *thread = here->thread;

	if (mutex - cond_of(here, thread->near_gil) == GIL_SWITCH_MUTEX) {
		if (owns_gil_mutex(here))
			took_gil(here);
	} else if (thread->order.gil.lock == thread->near_gil && !read_gil(here, thread->near_gil).locked) {
		dropped_gil(here);
	}
}

INLINE void on_gilstate(struct here *here, u32 type, u32 reason)
{
	emit(here, type, KIND_NONE, 0, 0);
	if (intrudes_on_teardown(here))
		plan_teardown(here, reason);
}

/* To 3.9, a thread that ends by itself calls pthread_exit too, but it has deleted its thread state. */
INLINE void on_pthread_exit(struct here *here, u64 caller)
{
	struct target *target = here->target;

	if (caller >= target->text_start && caller < target->text_end && finalizing(here) && bound_tstate(here))
		plan_teardown(here, TEARDOWN_ENDED);
}

/* ---- Free-threaded builds ---- */

#define SECTION_INACTIVE 1
#define SECTION_MUTEX 8

INLINE void on_section(struct here *here, u32 type, u64 tstate)
{
	u64 section = user64(tstate + here->target->layout.tstate_section);
	u64 mutex = user64((section & ~3ULL) + SECTION_MUTEX);
	struct step *step;

	if (!mutex || (type == TYPE_SUSPEND && section & SECTION_INACTIVE))
		return;
	step = plan_mark(here, type, type == TYPE_RESUME ? user8(mutex) & 1 : 0, 0);
	step->request.lock = mutex;
	step->request.kind = KIND_PY_MUTEX;
}

/* "The global interpreter lock (GIL) has been enabled to load module '%U'", from Python/import.c. */
INLINE void on_warning(struct here *here, u64 format, u64 module)
{
	if (user64(format) == WORD("The glob") && user64(format + 8) == WORD("al inter"))
		plan_mark(here, TYPE_GIL_ENABLED, 0, 0)->text = module;
}
