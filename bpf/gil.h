/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Follows the GIL through the calls that it makes to libc. take_gil and drop_gil are inlined, cloned or
 * unnamed, depending on the build, but every copy makes the same calls on the same fields of the GIL's struct.
 */
#pragma once

#include "events.h"
#include "gilscope.h"
#include "glibc.h"
#include "helpers.h"
#include "memory.h"
#include "plan.h"
#include "python.h"

/* Offsets in the GIL's struct, counted from its `cond`. They are the same in every version. */
#define GIL_INTERVAL_OFFSET -32
#define GIL_LAST_HOLDER_OFFSET -24
#define GIL_MUTEX_OFFSET COND_BYTES
#define GIL_SWITCH_COND_OFFSET (GIL_MUTEX_OFFSET + MUTEX_BYTES)
#define GIL_SWITCH_MUTEX_OFFSET (GIL_SWITCH_COND_OFFSET + COND_BYTES)
#define GIL_END_OFFSET (GIL_SWITCH_MUTEX_OFFSET + MUTEX_BYTES)

/* The first fields of the GIL's struct. */
struct gil_state {
	u64 interval; /* the switch interval, in microseconds */
	u64 last_holder; /* a thread state */
	s32 locked;
	u64 switch_number;
};

/* Returns the address of a GIL's `cond`. */
static __always_inline u64 cond_of(struct hit *hit, u64 gil)
{
	return gil + hit->target->layout.gil_cond;
}

/* Returns the present state of a GIL. */
static __always_inline struct gil_state read_gil(struct hit *hit, u64 gil)
{
	struct gil_state state;

	bpf_probe_read_user(&state, sizeof(state), cond_of(hit, gil) + GIL_INTERVAL_OFFSET);
	return state;
}

/* Returns whether `address` is in a mutex or a condition of the GIL that this thread used last. */
static __always_inline int inside_gil(struct hit *hit, u64 address)
{
	return address - cond_of(hit, hit->thread->last_gil) < GIL_END_OFFSET;
}

/*
 * Returns whether `cond` is the `cond` of a GIL, and if so makes that the thread's last GIL. From 3.12 each
 * GIL lies inside an interpreter, which points back to it.
 */
static __always_inline int recognize_gil(struct hit *hit, u64 cond)
{
	struct layout *layout = &hit->target->layout;
	u64 gil = cond - layout->gil_cond;

	if (layout->interp_own_gil < 0 || !is_worth_reading(gil) ||
	    read_u64(gil - layout->interp_own_gil + layout->interp_gil_pointer) != gil)
		return 0;
	hit->thread->last_gil = gil;
	return 1;
}

/* Returns whether this thread has locked the `mutex` of its last GIL. */
static __always_inline int owns_gil_mutex(struct hit *hit)
{
	u64 mutex = cond_of(hit, hit->thread->last_gil) + GIL_MUTEX_OFFSET;

	return read_u32(mutex + MUTEX_OWNER_OFFSET) == hit->thread->ns_tid;
}

/* Reads from memory whether this thread holds a GIL. This is needed when no probe has been following the GIL. */
static __always_inline void refresh_gil_hold(struct hit *hit)
{
	struct layout *layout = &hit->target->layout;
	struct thread *thread = hit->thread;
	struct gil_state state;
	u32 taker;

	thread->order.gil.lock = 0;
	if (layout->runtime_gil >= 0) {
		thread->last_gil = hit->target->runtime + layout->runtime_gil;
	} else {
		u64 tstate = bound_tstate(hit);

		if (tstate)
			thread->last_gil =
				read_u64(read_u64(tstate + layout->tstate_interp) + layout->interp_gil_pointer);
		if (!thread->last_gil)
			return;
	}
	state = read_gil(hit, thread->last_gil);
	if (state.locked != 1 || read_u64(state.last_holder + layout->tstate_thread_id) != own_pthread(hit))
		return;
	/* Another thread's take_gil sets `locked` before `last_holder`, and has the switch mutex for both. */
	taker = read_u32(cond_of(hit, thread->last_gil) + GIL_SWITCH_MUTEX_OFFSET + MUTEX_OWNER_OFFSET);
	if ((taker && taker != thread->ns_tid) || read_gil(hit, thread->last_gil).last_holder != state.last_holder)
		return;
	thread->tstate = state.last_holder;
	thread->order.gil.lock = thread->last_gil;
	thread->order.gil.since = hit->now;
}

/* Returns whether finalization has begun. The first thread to notice it sends the FINALIZE event. */
static __always_inline int check_finalizing(struct hit *hit)
{
	struct target *target = hit->target;
	u64 tstate = read_u64(target->runtime + target->layout.runtime_finalizing);

	if (!tstate) {
		target->finalizer = 0; /* An embedder may initialize Python again. */
		return 0;
	}
	if (!target->finalizer) {
		target->finalizer = read_u64(tstate + target->layout.tstate_thread_id) | 1;
		emit_event(hit, TYPE_FINALIZE, KIND_NONE, 0, 0);
	}
	return 1;
}

/* Plans a TEARDOWN event. `reason` is an `enum teardown`. */
static __always_inline void plan_teardown(struct hit *hit, u32 reason)
{
	plan_rare_event(hit, TYPE_TEARDOWN, reason, bound_tstate(hit) ? 0 : FLAG_NO_THREAD_STATE);
}

/* Returns whether another thread is finalizing the interpreter. */
static __always_inline int another_thread_finalizes(struct hit *hit)
{
	return check_finalizing(hit) && hit->target->finalizer != (own_pthread(hit) | 1);
}

/* Records that this thread has taken its last GIL. */
static __always_inline void took_gil(struct hit *hit)
{
	struct thread *thread = hit->thread;
	u64 gil = thread->last_gil;

	/* Locks that it holds now were held while it asked for the GIL. */
	thread->order.gil.lock = 0;
	if (thread->order.depth | thread->aside_holds)
		plan_step(hit, TYPE_ACQUIRE, KIND_GIL, gil, 0, DO_SITE | DO_ORDER | DO_EMIT);
	else
		plan_step(hit, TYPE_ACQUIRE, KIND_GIL, gil, 0, DO_EMIT);
	thread->tstate = read_u64(cond_of(hit, gil) + GIL_LAST_HOLDER_OFFSET);
	thread->order.gil.lock = gil;
	thread->order.gil.since = hit->now;
	thread->waits_for_gil = 0;
	thread->polls = 0;
	if (hit->target->finalizer && another_thread_finalizes(hit)) {
		emit_event(hit, TYPE_ACQUIRE, KIND_GIL, gil, 0);
		plan_teardown(hit, TEARDOWN_ASKED);
	}
}

/* Records that this thread has dropped its last GIL. */
static __always_inline void dropped_gil(struct hit *hit)
{
	struct thread *thread = hit->thread;

	thread->order.gil.lock = 0;
	plan_step(hit, TYPE_RELEASE, KIND_GIL, thread->last_gil, 0, DO_EMIT);
}

/*
 * Handles pthread_cond_signal, which shows the GIL at level `gil`. take_gil signals `switch_cond` and drop_gil
 * signals `cond`, once each, under the GIL's mutex. glibc also signals a condition itself when a waiter times
 * out, but without the mutex.
 */
static __always_inline void on_cond_signal(struct hit *hit, u64 cond)
{
	u64 field;

	if (!inside_gil(hit, cond) && !recognize_gil(hit, cond - GIL_SWITCH_COND_OFFSET))
		return;
	if (!owns_gil_mutex(hit))
		return;
	field = cond - cond_of(hit, hit->thread->last_gil);
	if (field == GIL_SWITCH_COND_OFFSET)
		took_gil(hit);
	else if (hit->thread->order.gil.lock)
		dropped_gil(hit);
}

/*
 * Handles the unlock of one of the GIL's mutexes, which shows the GIL at level `locks`, where unlocks are
 * probed anyway. Only take_gil unlocks `switch_mutex` while it has `mutex`. drop_gil unlocks `mutex`, but so do
 * a few functions that keep the GIL, so `locked` is checked too.
 */
static __always_inline void on_gil_unlock(struct hit *hit, u64 mutex)
{
	struct thread *thread = hit->thread;

	if (mutex - cond_of(hit, thread->last_gil) == GIL_SWITCH_MUTEX_OFFSET) {
		if (owns_gil_mutex(hit))
			took_gil(hit);
	} else if (thread->order.gil.lock == thread->last_gil && !read_gil(hit, thread->last_gil).locked) {
		dropped_gil(hit);
	}
}

/* Handles PyGILState_Ensure and PyGILState_Release. */
static __always_inline void on_gilstate(struct hit *hit, u32 type, u32 reason)
{
	emit_event(hit, type, KIND_NONE, 0, 0);
	if (another_thread_finalizes(hit))
		plan_teardown(hit, reason);
}

/*
 * Handles pthread_exit, with which the interpreter ends a thread that asks for the GIL during finalization.
 * Up to 3.9, a thread that ends normally calls it too, but has deleted its thread state by then.
 */
static __always_inline void on_pthread_exit(struct hit *hit, u64 caller)
{
	struct target *target = hit->target;

	if (caller >= target->text_start && caller < target->text_end && check_finalizing(hit) && bound_tstate(hit))
		plan_teardown(hit, TEARDOWN_ENDED);
}

/* ---- Free-threaded builds ---- */

#define SECTION_INACTIVE 1 /* a tag on the pointer to a PyCriticalSection */
#define SECTION_MUTEX_OFFSET 8
#define PY_MUTEX_LOCKED 1 /* a bit in a PyMutex */

/* Handles the suspension or the resumption of a thread's innermost critical section. */
static __always_inline void on_critical_section(struct hit *hit, u32 type, u64 tstate)
{
	u64 section = read_u64(tstate + hit->target->layout.tstate_section);
	u64 mutex = read_u64((section & ~POINTER_TAG_MASK) + SECTION_MUTEX_OFFSET);
	struct step *step;

	if (!mutex || (type == TYPE_SUSPEND && section & SECTION_INACTIVE))
		return;
	step = plan_rare_event(hit, type, type == TYPE_RESUME ? read_u8(mutex) & PY_MUTEX_LOCKED : 0, 0);
	step->request.lock = mutex;
	step->request.kind = KIND_PY_MUTEX;
}

/*
 * Handles PyErr_WarnFormat, and looks for this warning from Python/import.c:
 * "The global interpreter lock (GIL) has been enabled to load module '%U'".
 */
static __always_inline void on_warning(struct hit *hit, u64 format, u64 module)
{
	if (read_u64(format) == WORD("The glob") && read_u64(format + WORD_BYTES) == WORD("al inter"))
		plan_rare_event(hit, TYPE_GIL_ENABLED, 0, 0)->text = module;
}
