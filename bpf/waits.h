/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Turns sleeps into WAIT and WOKEN events, and works out which lock each futex wait is for. */
#pragma once

#include "events.h"
#include "gil.h"
#include "gilscope.h"
#include "glibc.h"
#include "helpers.h"
#include "holds.h"
#include "locks.h"
#include "memory.h"
#include "notes.h"
#include "plan.h"
#include "pylocks.h"
#include "python.h"

enum { FUTEX_OP_WAIT = 0, FUTEX_OP_LOCK_PI = 6, FUTEX_OP_WAIT_BITSET = 9, FUTEX_OP_LOCK_PI2 = 13 };
#define FUTEX_OP_MASK 127
#define FUTEX_FLAGS 0x180 /* private, and on the real-time clock */
#define MAX_CLOCKS 16

/* Memory is taken for a pthread_mutex_t only if its fields are within these limits. */
#define MAX_MUTEX_USERS 4096
#define MUTEX_KIND_LIMIT 1024
#define TID_LIMIT (1 << 22) /* the kernel's PID_MAX_LIMIT */

/* Returns whether a futex call with this second argument waits. The others may sleep too, in a page fault. */
static __always_inline int is_futex_wait(u32 op)
{
	op &= FUTEX_OP_MASK;
	return op == FUTEX_OP_WAIT || op == FUTEX_OP_WAIT_BITSET || op == FUTEX_OP_LOCK_PI || op == FUTEX_OP_LOCK_PI2;
}

/* Plans the step for a futex wait inside the GIL's struct. `timed` says whether the wait has a timeout. */
static __always_inline void wait_for_gil(struct hit *hit, u64 address, int timed)
{
	struct thread *thread = hit->thread;
	struct target *target = hit->target;
	u64 gil = thread->last_gil;
	struct gil_state state;
	/* take_gil polls with a timed wait on `cond`. Other waits are on the mutexes, or are drop_gil's. */
	int polls = timed && address - cond_of(hit, gil) < COND_BYTES;
	u32 sample = polls && hit->now >= target->next_sample ? DO_SAMPLE : 0;
	struct step *step;

	if (thread->order.gil.lock)
		return;
	state = read_gil(hit, gil);
	if (polls) {
		/* The count of switches also stays if the holder drops the GIL and takes it back, but that wakes us. */
		thread->polls = state.switch_number == thread->switch_number && !thread->waker ? thread->polls + 1 : 0;
		thread->switch_number = state.switch_number;
		if (thread->polls > 1) {
			target->starved = hit->now;
			target->starved_gil = gil;
		}
		if (state.interval != target->switch_interval) {
			target->switch_interval = state.interval;
			send_note(hit, WHAT_INTERVAL, thread->image, bpf_get_current_task(),
				  state.interval >> 32 ? -1U : state.interval, BPF_RB_NO_WAKEUP);
		}
	}
	step = plan_step(hit, TYPE_WAIT, KIND_GIL, gil, 0, sample);
	if (thread->waits_for_gil)
		return;
	step->actions |= DO_SITE | DO_EMIT;
	if (target->level == LEVEL_WAITS && state.locked == 1)
		step->arg = native_id_of(target, state.last_holder);
	if (polls && target->level > LEVEL_WAITS) {
		thread->waits_for_gil = 1;
	} else {
		thread->futex_lock = gil;
		thread->wait_kind = KIND_GIL;
	}
}

/*
 * Returns the lock that a futex wait on `address` is for. That is `address` itself, unless the thread waits
 * for a PyMutex. Then it sleeps on a semaphore in a wait_entry on its own stack (Python/parking_lot.c), where
 * the PyMutex's address comes before the semaphore, and a node of a doubly linked list after it. A waker first
 * takes the node off its list, clears it and sets the flag that follows it, and the thread may still go to sleep then.
 */
static __always_inline u64 parked_on(struct hit *hit, u64 address)
{
	u64 node = address + SEM_BYTES, next;

	if (!hit->target->parking_lot || address - hit->thread->step.sp >= PARKING_DISTANCE_BYTES)
		return address;
	next = read_u64(node);
	if (next ? read_u64(next + WORD_BYTES) == node : !read_u64(node + WORD_BYTES) && read_u8(node + 2 * WORD_BYTES) == 1)
		return read_u64(address - WORD_BYTES);
	return address;
}

/* Plans the step for any other futex wait, and ties it to the condition or the lock that the thread asked for. */
static __always_inline void wait_for_lock(struct hit *hit, u64 address, int timed)
{
	struct thread *thread = hit->thread;
	struct hold *wanted = &thread->wanted;
	struct step *step = plan_step(hit, TYPE_WAIT, KIND_FUTEX, address, timed ? FLAG_TRY : 0,
				      DO_SITE | DO_DEEP_SITE | DO_CONTEXT | DO_EMIT);
	struct hold *request = &step->request;
	struct lock *lock = known_lock(hit, address);
	struct mutex_state mutex;

	request->lock = tagged_address(address, lock);
	if (address - thread->cond < COND_BYTES && (step->arguments[1] & FUTEX_OP_MASK) == FUTEX_OP_WAIT_BITSET) {
		request->lock = thread->cond;
		request->kind = KIND_IDLE;
		/* The wake-up was not for this thread, so it never asked for its mutex. */
		if (thread->relocking)
			emit_event(hit, TYPE_RELEASE, KIND_MUTEX, wanted->lock, FLAG_CONDITION);
		thread->relocking = 0;
	} else if (thread->wanted_op == OP_GUARD_ACQUIRE && thread->wanted_sp - step->sp < 2 * GUARD_CALL_BYTES) {
		request->lock = wanted->lock;
		request->kind = KIND_GUARD;
	} else if (address - (wanted->lock & ADDRESS_MASK) < (wanted->kind == KIND_RWLOCK ? RWLOCK_BYTES : 1)) {
		request->lock = wanted->lock;
		request->flags |= wanted->flags & FLAG_SHARED;
		/* A bare semaphore that nobody was seen to take may be anything. Its stack will tell. */
		if (wanted->kind != KIND_PY_THREAD || (lock && lock->holder))
			request->kind = wanted->kind;
		if (wanted->kind == KIND_MUTEX) {
			request->site = wanted->site;
			step->actions = DO_EMIT;
		}
	}
	barrier();
	/* Any of glibc's locks waits on this value, but only a mutex has an owner. So check that it looks like one. */
	if ((u32)step->arguments[2] == MUTEX_CONTENDED && !bpf_probe_read_user(&mutex, sizeof(mutex), address) &&
	    mutex.users - 1 < MAX_MUTEX_USERS && mutex.kind < MUTEX_KIND_LIMIT && mutex.owner < TID_LIMIT)
		step->arg = mutex.owner;
	thread->futex_lock = request->lock;
	thread->wait_kind = request->kind;
}

/* Plans the step for a futex wait whose arguments are in the step. */
static __always_inline void wait_on_futex(struct hit *hit)
{
	u64 *arguments = hit->thread->step.arguments;

	if (inside_gil(hit, arguments[0]))
		wait_for_gil(hit, arguments[0], arguments[3] != 0);
	else
		wait_for_lock(hit, parked_on(hit, arguments[0]), arguments[3] != 0);
}

/* Plans the step for a sleep in anything but a futex. Its stack will tell what it is for. */
static __always_inline void wait_in_call(struct hit *hit)
{
	plan_step(hit, TYPE_WAIT, KIND_IDLE, 0, FLAG_NO_FUTEX, DO_SITE | DO_DEEP_SITE | DO_CONTEXT | DO_EMIT);
	hit->thread->wait_kind = KIND_IDLE;
}

/* Sends the WOKEN event that ends a wait. A futex wait with a timeout that no thread woke has timed out. */
static __always_inline void end_wait(struct hit *hit)
{
	struct thread *thread = hit->thread;
	int timed_out = thread->futex_lock && thread->step.arguments[3] && !thread->waker;

	emit_event_for(hit, thread->tid, TYPE_WOKEN, thread->wait_kind, thread->futex_lock, 0, thread->waker,
		       gil_flag(thread) | (timed_out ? FLAG_TIMED_OUT : 0) | (thread->futex_lock ? 0 : FLAG_NO_FUTEX));
	if (thread->cond && thread->cond == thread->futex_lock) {
		hit->target = lookup_target(&thread->image);
		if (hit->target && thread->window == hit->target->window)
			start_relock(hit);
	}
	thread->futex_lock = thread->wait_kind = 0;
}
