/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Works out sites. An event has a site, which is a hash of where its thread is, and not a stack. The
 * stack is captured only when the site is new, so its cost is paid once.
 */
#pragma once

#include "events.h"
#include "gilscope.h"
#include "hash.h"
#include "helpers.h"
#include "maps.h"
#include "memory.h"
#include "plan.h"
#include "python.h"

/* How many of the innermost Python frames go into each hash. */
#define PLACE_FRAMES 2 /* into a place: see needs_own_stack() */
#define SHALLOW_FRAMES 3 /* into a site */
#define DEEP_FRAMES 12 /* into a site with DO_DEEP_SITE */

#define MAX_HASHED_CALLERS 4
#define MAX_CALLER_FRAME_BYTES 4096
#define MIN_CODE_DISTANCE_BYTES (1 << 24) /* A word that points just above the frame is no return address. */
#define MAX_STACKS_PER_PLACE 4
#define LOCK_HASH_BITS 6 /* Without Python frames, locks split one site into at most 2^6. */

/* Returns `hash` with the innermost Python frames mixed into it. Also mixes the first few into step->hash. */
static __always_inline u64 hash_python(struct target *target, struct step *step, u64 tstate, u64 hash)
{
	struct layout *layout = &target->layout;
	u64 frame = top_frame(layout, tstate);

#pragma nounroll
	for (int i = 0; i < DEEP_FRAMES && load_frame(target, step, frame); i++) {
		hash = mix_frame(layout, step, hash);
		if (i < PLACE_FRAMES)
			step->hash = mix_frame(layout, step, step->hash);
		if (i == SHALLOW_FRAMES - 1 && !(step->actions & DO_DEEP_SITE))
			break;
		frame = frame_field(step, layout->frame_previous);
	}
	return hash;
}

/* Returns a hash of the current thread's innermost Python frames, as hash_python() does for step->tstate. */
#ifdef GILSCOPE_PRELOAD
static __always_inline u64 hash_own_python(struct hit *hit, struct step *step);
#else
#define hash_own_python(hit, step) hash_python((hit)->target, step, (step)->tstate, 0)
#endif

/*
 * Returns `hash` with a few native return addresses mixed into it.
 *
 * Unoptimized C++ reaches a lock through wrappers, so the first return address is the same for every caller.
 * Such code has frame pointers. Optimized code may keep anything in that register, so the register is trusted
 * only while it leads along a plausible chain of frames.
 */
static __always_inline u64 hash_callers(struct step *step, u64 hash)
{
	u64 low = step->sp, bp = step->bp, link[2]; /* the caller's frame pointer, and the return address */

#pragma nounroll
	for (int i = 0; i < MAX_HASHED_CALLERS && bp - low < MAX_CALLER_FRAME_BYTES; i++) {
		if (bpf_probe_read_user(link, sizeof(link), bp) || link[0] - bp - 1 >= MAX_CALLER_FRAME_BYTES ||
		    link[1] - bp < MIN_CODE_DISTANCE_BYTES)
			break;
		hash = mix_hash(hash, link[1]);
		low = bp;
		bp = link[0];
	}
	return hash;
}

/* Returns the current thread's site, which is never 0. Also sets the step's `tstate`, `ns_tid` and `hash`. */
static __always_inline u64 site_of(struct hit *hit, struct step *step)
{
	struct thread *thread = hit->thread;
	/* glibc puts a thread's pointer at the top of its stack, so this depth is the same in each thread. */
	u64 hash = mix_hash(mix_hash(thread->image, thread->pointer - step->sp), step->ip ^ (u64)step->type << 56);

	hash = mix_hash(hash, thread->site_hash ^ step->text);
	if (step->request.kind != KIND_GIL)
		hash = hash_callers(step, hash);
	step->hash = 0;
	step->tstate = own_tstate(hit);
	step->ns_tid = thread->ns_tid;
	/* With no Python frames to tell callers apart, a few bits of the lock's hash do it. */
	if (!step->tstate)
		hash = mix_hash(hash, mix_hash(0, step->request.lock << (64 - ADDRESS_BITS)) >> (64 - LOCK_HASH_BITS));
	return mix_hash(hash, hash_own_python(hit, step)) | 1;
}

/*
 * Returns whether a new site should have its stack captured. If not, the step is given an earlier site.
 *
 * Imports take the same few locks at tens of thousands of depths. So stacks are counted by place: one thread
 * taking one lock at one instruction, on one Python line and with the same locks held. After
 * MAX_STACKS_PER_PLACE stacks from one place, later callers reuse the last of them.
 */
static __always_inline int needs_own_stack(struct hit *hit, struct step *step)
{
	struct hold *request = &step->request;
	struct seen *seen, first = { .count = 1, .site = request->site };
	u64 key = mix_hash(mix_hash(step->hash, step->ip), hit->thread->site_hash ^ hit->thread->tid);

	if (step->type != TYPE_ACQUIRE || request->kind == KIND_WORLD)
		return 1;
	/* A Python lock is identified by its line. A native one may share its line with any other. */
	if (request->kind < KIND_PY_LOCK || request->kind > KIND_PY_THREAD)
		key = mix_hash(key, request->lock << (64 - ADDRESS_BITS));
	seen = lookup_seen(&key);
	if (!seen) {
		update_seen(&key, &first);
		return 1;
	}
	key = seen->site;
	if (seen->count >= MAX_STACKS_PER_PLACE && lookup_seen(&key)) {
		request->site = key;
		return 0;
	}
	seen->count++;
	seen->site = request->site;
	return 1;
}
