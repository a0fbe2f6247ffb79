/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Watches one-time initializers that run with the GIL. One that imports a module or runs Python code can lose
 * the GIL, even if it didn't this time.
 */
#pragma once

#include "events.h"
#include "gilscope.h"
#include "glibc.h"
#include "hash.h"
#include "helpers.h"
#include "holds.h"
#include "memory.h"
#include "orders.h"
#include "plan.h"

#define HASHED_FRAME_WORDS 8

/*
 * Returns a hash of the memory where the thread's next Python frame would go, or 0 before 3.11. Only a call of a
 * Python function writes there, so comparing two hashes shows such a call without a probe on the interpreter.
 */
static __always_inline u64 hash_next_frame(struct hit *hit)
{
	s32 offset = hit->target->layout.tstate_stack_top;
	u64 words[HASHED_FRAME_WORDS], hash;

	if (offset < 0)
		return 0;
	hash = read_u64(hit->thread->tstate + offset);
	bpf_probe_read_user(words, sizeof(words), hash);
	for (int i = 0; i < HASHED_FRAME_WORDS; i++)
		hash = mix_hash(hash, words[i]);
	return hash;
}

/* Begins to watch the initializer of the guard at `address`, unless it runs without the GIL or inside another. */
static __always_inline void begin_initializer(struct hit *hit, u64 address)
{
	struct thread *thread = hit->thread;

	if (!thread->order.gil.lock || (thread->initializer && find_hold(thread, thread->initializer)))
		return;
	thread->initializer = address;
	thread->frames_hash = hash_next_frame(hit);
}

/* Handles the end of any initializer, before its hold ends. `address` is that of its guard, if the hit has it. */
static __always_inline void end_initializer(struct hit *hit, u64 address)
{
	struct thread *thread = hit->thread;
	struct hold *hold;

	if (!thread->initializer || (address && address != thread->initializer))
		return;
	hold = find_hold(thread, thread->initializer);
	if (hold && !address && (hold->kind != KIND_ONCE || read_u32(thread->initializer) & ONCE_IN_PROGRESS))
		return;
	thread->initializer = 0;
	if (hold && thread->order.gil.lock && hash_next_frame(hit) != thread->frames_hash)
		send_remark(hit, hold, FLAG_CALLS_PYTHON);
}

/* Handles the function that every import calls, whether its module is loaded or not. */
static __always_inline void on_import(struct hit *hit)
{
	if (hit->thread->initializer && hit->thread->order.depth)
		plan_step(hit, TYPE_ACQUIRE, KIND_GIL, hit->thread->last_gil, FLAG_CALLS_PYTHON, DO_SITE | DO_ORDER);
}
