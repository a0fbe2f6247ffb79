/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Sends notes: news of a process or a thread, on a ring that no flood of events can delay. */
#pragma once

#include "events.h"
#include "gilscope.h"
#include "helpers.h"
#include "maps.h"

#ifdef GILSCOPE_PRELOAD
static void send_note(struct hit *hit, u32 what, u32 image, u64 task, u32 arg, u64 wakeup);
#else
#include "threads.h"

/* Sends a note about `task`. `wakeup` is a BPF_RB_ flag that says whether to wake the recorder. */
static __always_inline void send_note(struct hit *hit, u32 what, u32 image, u64 task, u32 arg, u64 wakeup)
{
	struct note *note = reserve_note();

	if (!note) {
		count_loss(hit->settings, CAUSE_RING, hit->now);
		return;
	}
	note->what = what;
	note->image = image;
	note->time = hit->now;
	note->pid = visible_pid(hit->settings, task);
	note->tid = visible_id(hit->settings, task);
	note->ns_tid = native_id(hit->settings, task);
	note->arg = arg;
	bpf_get_current_comm(note->name, sizeof(note->name));
	bpf_ringbuf_submit(note, wakeup);
}
#endif
