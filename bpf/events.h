/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Defines the context that every handler works in, and sends events and counts of losses to the recorder. */
#pragma once

#include "gilscope.h"
#include "helpers.h"
#include "maps.h"

/* The context of one hit: one run of a probe, on one thread. threads.h fills it in. */
struct hit {
	struct settings *settings;
	struct target *target;
	struct thread *thread;
	s64 now; /* in CLOCK_MONOTONIC nanoseconds */
};

/* Counts something that could not be recorded, so that the recorder can store a gap for it. */
static __always_inline void count_loss(struct settings *settings, u32 cause, s64 now)
{
	u32 key = cause;
	struct loss *loss = lookup_loss(&key);

	if (!loss)
		return;
	if (loss->count == settings->acknowledged[cause])
		loss->first = now;
	loss->last = now;
	/* A relaxed add is the only atomic that Linux 5.15 can compile for arm64. */
	__atomic_fetch_add(&loss->count, 1, __ATOMIC_RELAXED);
}

/* Sends an event for the thread `tid`, which belongs to the current process. */
static __always_inline void emit_event_for(struct hit *hit, u32 tid, u32 type, u32 kind, u64 lock, u64 site,
					   u32 arg, u32 flags)
{
	struct event *event = reserve_event();

	if (!event) {
		count_loss(hit->settings, CAUSE_RING, hit->now);
		return;
	}
	event->time = hit->now;
	event->lock = lock;
	event->site = site;
	event->tid = tid;
	event->image = hit->thread->image;
	event->arg = arg;
	event->flags = flags;
	event->type = type;
	event->kind = kind;
	bpf_ringbuf_submit(event, BPF_RB_NO_WAKEUP);
}

/* Returns FLAG_HOLDS_GIL, which is 1, if the thread holds a GIL, and otherwise 0. */
static __always_inline u32 gil_flag(struct thread *thread)
{
	return sign_bit(-thread->order.gil.lock);
}

/* Sends an event for the current thread at once, without a site. */
static __always_inline void emit_event(struct hit *hit, u32 type, u32 kind, u64 lock, u32 flags)
{
	emit_event_for(hit, hit->thread->tid, type, kind, lock, 0, 0, flags | gil_flag(hit->thread));
}

/* Sends a READY event for the last `length` nanoseconds. */
static __always_inline void emit_ready(struct hit *hit, u64 length, u32 flags)
{
	length /= 1000;
	emit_event_for(hit, hit->thread->tid, TYPE_READY, KIND_NONE, 0, 0, length >> 32 ? -1U : length, flags);
}
