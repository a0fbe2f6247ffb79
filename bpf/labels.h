/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Reads the messages of gilscope/labels.py. It passes each to libc's a64l(), which hardly anything else calls, and
 * which does nothing with a string that is empty. So a message costs a process that isn't traced one call.
 */
#pragma once

#include "events.h"
#include "gilscope.h"
#include "hash.h"
#include "helpers.h"
#include "maps.h"
#include "memory.h"
#include "plan.h"

#define MESSAGE_MARK 0x706f63736c696700 /* a zero byte, and "gilscop" */
#define REPEAT_ORDERS 0xffffffff /* in place of a depth: send every order again, as if it were new */

/* The text of the thread's innermost label follows this, in UTF-8. */
struct message {
	u64 mark;
	u64 key; /* a hash of the text */
	u64 depth; /* how many labels the thread is in */
};

/* Plans a LABEL event. Its site stands for the text, which is sent once, in a capture without a stack. */
static __always_inline void on_message(struct hit *hit, u64 address)
{
	struct message message;
	struct step *step;

	if (bpf_probe_read_user(&message, sizeof(message), address) || message.mark != MESSAGE_MARK)
		return;
	if (message.depth == REPEAT_ORDERS) {
		hit->target->order_round++;
		return;
	}
	step = plan_step(hit, TYPE_LABEL, KIND_NONE, 0, 0, DO_EMIT);
	step->arg = message.depth;
	if (!message.depth)
		return;
	step->request.site = mix_hash(hit->thread->image, message.key) | 1;
	step->text = address + sizeof(message);
	step->tstate = 0;
	step->ns_tid = hit->thread->ns_tid;
	if (!lookup_seen(&step->request.site))
		step->actions |= DO_CAPTURE;
}
