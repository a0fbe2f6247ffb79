/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Handles the uprobes. They all run one program, and each one's cookie says which function was hit. */
#pragma once

#include "calls.h"
#include "cpu.h"
#include "events.h"
#include "gil.h"
#include "gilscope.h"
#include "helpers.h"
#include "maps.h"
#include "memory.h"
#include "threads.h"

#define HITS_PER_FLUSH 32

/* Counts a hit for the overhead limit. The process's total is shared, so each thread adds to it in batches. */
static __always_inline void count_hit(struct thread *thread, u32 weight)
{
	struct process *process;

	thread->hits += weight;
	if (thread->hits < HITS_PER_FLUSH)
		return;
	process = lookup_process(&thread->pid);
	if (process)
		__atomic_fetch_add(&process->hits, thread->hits, __ATOMIC_RELAXED);
	thread->hits = 0;
}

/* Runs at every uprobe. */
static __always_inline int handle_uprobe(u64 *registers)
{
	union {
		u64 word;
		struct cookie fields;
	} cookie = { bpf_get_attach_cookie(registers) };
	struct hit hit;
	struct step *step;

	if (!load_thread(&hit))
		return 0;
	count_hit(hit.thread, 1 + cookie.fields.stepped * (STEPPED_WEIGHT - 1));
	/* In most programs, half of all hits lock the GIL's mutexes. Their unlocks tell all that is needed. */
	if (cookie.fields.op == OP_MUTEX_LOCK && registers[REG_ARG0] - hit.thread->last_gil < GIL_END_OFFSET)
		return 0;
	if (!load_target(&hit))
		return 0;
	/* Ignore the probes of a window that has closed, of the image before an exec, or of a vfork's parent. */
	if (cookie.fields.token != (u16)hit.target->window && cookie.fields.token != (u16)hit.target->attachment)
		return 0;
	hit.now = clock_now(hit.settings);
	begin_call(&hit, cookie.fields.op, registers[REG_ARG0]);
	step = &hit.thread->step;
	step->sp = registers[REG_SP];
	step->bp = registers[REG_BP];
	barrier();
	step->entry_sp = cookie.fields.hint & HINT_FROM_FRAME_POINTER ? step->bp : step->sp;
	step->entry_sp += WORD_BYTES * cookie.fields.pushed;
	barrier();
	handle_call(&hit, registers, cookie.fields.op, cookie.fields.hint, cookie.fields.arguments);
	return 0;
}
