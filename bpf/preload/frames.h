/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Hashes a thread's own Python frames. Outside the interpreter, reading them takes system calls, since an exit may
 * free them at any moment. But they can't change there either, so they are hashed as the thread leaves it.
 */
#pragma once

#include "reads.h"
#include "state.h"

#include "../plan.h"
#include "../sites.h"

#define DEEP_HASH_DEPARTURES 64 /* After a deep hash was needed outside, so many departures make one in advance. */

static __always_inline struct frames_hash hash_frames(struct hit *hit, struct step *step)
{
	u64 site;

	step->hash = 0;
	site = hash_python(hit->target, step, step->tstate, 0) | 1;
	return (struct frames_hash){ site, step->hash };
}

static __always_inline u64 hash_own_python(struct hit *hit, struct step *step)
{
	struct own_thread *me = self;
	int is_deep = !!(step->actions & DO_DEEP_SITE);
	int is_returning = step->type == TYPE_ACQUIRE && step->request.kind == KIND_GIL;
	struct frames_hash *known = &me->hashes[is_deep];

	if (!step->tstate)
		return 0;
	if (!me->has_left_python || me->may_read_python || (me->thread.order.gil.lock && !is_returning)) {
		me->has_left_python = 0;
		return hash_frames(hit, step).site;
	}
	if (is_deep)
		me->deep_wanted = DEEP_HASH_DEPARTURES;
	if (!known->site)
		*known = hash_frames(hit, step);
	step->hash = known->place;
	return known->site;
}

/* Runs just before the thread lets go of the GIL, or detaches from a free-threaded interpreter. */
static void leave_python(struct own_thread *me)
{
	struct step *step = &me->thread.sample; /* which only a timer would use */

	me->has_left_python = 1;
	me->hashes[0].site = me->hashes[1].site = 0;
	trust_python(me);
	if (!me->may_read_python)
		return;
	step->tstate = bound_tstate(&me->hit);
	step->actions = 0;
	me->hashes[0] = hash_frames(&me->hit, step);
	if (me->deep_wanted) {
		me->deep_wanted--;
		step->actions = DO_DEEP_SITE;
		me->hashes[1] = hash_frames(&me->hit, step);
	}
	me->may_read_python = 0;
}
