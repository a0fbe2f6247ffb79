/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Plans a step. A handler does no expensive work itself. It writes what it needs into its thread's
 * `struct step`, and run_step() in steps.h then does it.
 */
#pragma once

#include "events.h"
#include "gilscope.h"
#include "helpers.h"

/* The bits of step->actions. */
enum action {
	DO_SITE = 1, /* Work out the site, and capture the stack if the site is new. */
	DO_DEEP_SITE = 2, /* Hash more Python frames into the site. This is for paths that are slow anyway. */
	DO_ORDER = 4, /* Send the request with the locks that are held, if that combination is new. */
	DO_EMIT = 8, /* Send the event. */
	DO_HOLD = 16, /* Add the lock to the thread's held set. */
	DO_REMEMBER = 32, /* Keep the request in thread->wanted, for its futex waits. */
	DO_SAMPLE = 64, /* Sample the stack of the GIL's holder. */
	DO_CAPTURE = 128, /* Send the Python frames. */
	DO_NATIVE_STACK = 256, /* Send the registers and the native stack with them. */
	DO_NAME = 512, /* Only read the thread's name, if that is due. */
	DO_CONTEXT = 1024, /* Say in the event whether the thread has changed its Context. It needs DO_SITE. */
	DO_ATTEMPT = 2048, /* Keep the request in thread->attempt, for its result. */
};

/* Plans the step of this hit, in place of any earlier plan. The caller may adjust the step that is returned. */
static __always_inline struct step *plan_step(struct hit *hit, u32 type, u32 kind, u64 lock, u32 flags, u32 actions)
{
	struct step *step = &hit->thread->step;

	step->request.since = hit->now;
	step->request.lock = lock;
	step->request.site = 0;
	step->request.birth = 0;
	step->request.flags = flags | gil_flag(hit->thread);
	step->request.kind = kind;
	step->request.recursive = 0;
	step->text = 0;
	step->arg = 0;
	step->type = type;
	step->actions = actions;
	return step;
}

/* Plans a rare event that comes with its stack, such as a fork, a throw or a fatal signal. */
static __always_inline struct step *plan_rare_event(struct hit *hit, u32 type, u32 arg, u32 flags)
{
	struct step *step = plan_step(hit, type, KIND_NONE, 0, flags, DO_SITE | DO_DEEP_SITE | DO_EMIT);

	step->arg = arg;
	return step;
}

/* Plans a request that returns only with the lock. It needs no probe on its return: see FLAG_PENDING. */
static __always_inline struct step *plan_acquire(struct hit *hit, u32 kind, u64 address, u32 flags)
{
	return plan_step(hit, TYPE_ACQUIRE, kind, address, flags | FLAG_PENDING,
			 DO_SITE | DO_ORDER | DO_EMIT | DO_HOLD | DO_REMEMBER);
}

/* Plans a request that may fail. The OP_RESULT probe on its return tells whether the lock was taken. */
static __always_inline struct step *plan_attempt(struct hit *hit, u32 op, u32 kind, u64 address, u32 flags)
{
	hit->thread->wanted_op = op;
	hit->thread->wanted_sp = hit->thread->step.entry_sp;
	return plan_step(hit, TYPE_ACQUIRE, kind, address, flags,
			 DO_SITE | DO_REMEMBER | DO_ATTEMPT | (flags & FLAG_TRY ? 0 : DO_ORDER));
}
