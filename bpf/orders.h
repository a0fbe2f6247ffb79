/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Reports the order in which locks are taken. An order lists everything that was held at a request, so it
 * stays true whatever events are lost around it. Only holds that were set aside are left for the recorder to add.
 */
#pragma once

#include "events.h"
#include "gilscope.h"
#include "hash.h"
#include "helpers.h"
#include "holds.h"
#include "maps.h"

/* An order is sent again when it has been made this many times. */
#define FIRST_RESEND_COUNT 8
#define SECOND_RESEND_COUNT 64

#define HOLD_FLAG_BITS 16 /* the width of `flags` in struct hold */

/* Sends a remark on a hold, which is FLAG_LAST_HOLD or FLAG_CALLS_PYTHON, as a request for the GIL with that flag. */
static __always_inline void send_remark(struct hit *hit, struct hold *hold, u32 flag)
{
	struct thread *thread = hit->thread;
	struct {
		struct order order;
		struct hold hold;
	} remark = { .hold = *hold };

	remark.order.request.since = hit->now;
	remark.order.request.lock = thread->last_gil;
	remark.order.request.kind = KIND_GIL;
	remark.order.request.flags = flag;
	remark.order.tid = thread->tid;
	remark.order.image = thread->image;
	remark.order.count = remark.order.depth = 1;
	if (output_order(&remark, sizeof(remark)))
		count_loss(hit->settings, CAUSE_RING, hit->now);
}

/*
 * Sends a blocking request with all the locks that are held at it. It does so when that combination is new,
 * when a second thread first makes it, and at the two resend counts.
 */
static __always_inline void send_order(struct hit *hit, struct hold *request)
{
	struct thread *thread = hit->thread;
	struct order *order = &thread->order;
	u64 depth = order->depth, gil = order->gil.lock, key;
	struct seen *seen, fresh = { .count = 1, .tid = thread->tid };

	if (!(depth | gil | order->deep_since))
		return;
	thread->last_order = hit->now;
	key = mix_hash(request->site + hit->target->order_round, request->lock);
	key = mix_hash(key, (thread->held_hash + thread->aside_hash) ^ request->birth ^ gil);
	/* It matters whether the GIL was held without a break since the first held lock was taken. */
	key = mix_hash(key, request->flags ^
			    (depth ? (u64)(order->gil.since - thread->held[0].since) >> 63 << HOLD_FLAG_BITS : 0));
	seen = lookup_seen(&key);
	if (seen) {
		fresh.count = ++seen->count;
		if (seen->tid && seen->tid != thread->tid)
			seen->tid = 0;
		else if (fresh.count != FIRST_RESEND_COUNT && fresh.count != SECOND_RESEND_COUNT)
			return;
	}
	order->request = *request;
	order->gil.kind = KIND_GIL;
	order->tid = thread->tid;
	order->image = thread->image;
	order->count = fresh.count;
	barrier_var(depth);
	if (depth > MAX_HELD || output_order(order, sizeof(*order) + depth * sizeof(struct hold)))
		count_loss(hit->settings, CAUSE_RING, hit->now);
	else if (!seen)
		update_seen(&key, &fresh);
}
