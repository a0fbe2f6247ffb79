/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Defines what the library keeps for its process, and for each thread. */
#pragma once

#include "real.h"
#include "system.h"

#include "../cpu.h"
#include "../events.h"
#include "../gilscope.h"
#include "shared.h"

#define BLOCK_BYTES 256 /* Memory that may be unmapped is copied in blocks of this size. */
#define COPIED_BLOCKS 16
#define CHECKED_PAGES 128
#define ARENA_BLOCKS 64

enum status {
	STATUS_FORKED = 0, /* This is a new child, and all else that is kept here is still its parent's. */
	STATUS_CHANGING, /* One thread is changing the status, and the others go unseen meanwhile. */
	STATUS_UNDESCRIBED, /* The recorder has not yet described this interpreter. */
	STATUS_WATCHING,
	STATUS_STOPPED,
};

/* The memory that the kernel clears in a forked child, so that no way of forking goes unnoticed. */
struct unforked {
	u32 status;
	u32 lock_buckets_used;
	_Alignas(64) struct lock_bucket locks[];
};

/* A range of addresses. */
struct span {
	u64 start;
	u64 size;
};

/* The memory for a table's entries. It is mapped a block at a time, as the buckets come into use. */
struct arena {
	u8 *blocks[ARENA_BLOCKS];
};

/* This process's view of one ring: see slabs.h. */
struct own_ring {
	struct pool pool; /* a copy, since any process can write to the original */
	u32 *owners;
	u64 anchors[MAX_SEGMENTS_PER_RING];
	u64 *slabs; /* an entry for each, or 0 if it is not mapped */
	u32 current;
};

/* One thread's place in one ring. */
struct writer {
	struct chunk *chunk;
	u32 slab; /* that of `chunk` */
	u8 *next;
	u8 *end;
	s64 retry_at; /* The ring was full, and is not searched again before this time. */
};

/* A hash of a thread's Python frames, which stays true while the thread stays out of the interpreter. */
struct frames_hash {
	u64 site; /* 0 if it is not known */
	u64 place;
};

/* What the kernel had counted for a thread at some time. */
struct usage {
	s64 time;
	s64 cpu_ns;
	s64 preemptions;
	s64 sleeps;
};

struct own_thread {
	struct thread thread; /* This comes first, since the recorder reads its held set. */
	struct hit hit;
	u64 busy_at; /* the stack pointer of the call that is being handled, or 0 */
	u64 registers[MAX_REGISTERS]; /* of that call, as a struct pt_regs */
	struct writer writers[RINGS];
	struct chunk *held_back; /* a chunk with a capture that is not finished */
	u64 held_back_used;
	u32 held_back_slab;

	/* See reads.h. */
	struct span stack; /* a part of its stack that reaches to the top */
	struct span live_stack; /* what lies above the stack pointer, or at least that page of it */
	u64 object_page; /* that of the call's lock */
	u32 may_read_python;
	u32 has_copies;
	u64 checked_since; /* the count of unmappings at which `checked` was emptied */
	u64 checked[CHECKED_PAGES];
	u64 copied_from[COPIED_BLOCKS];

	/* See frames.h. */
	struct frames_hash hashes[2]; /* the shallow one and the deep one */
	u32 deep_wanted;
	u32 has_left_python;

	/* See delays.h. */
	struct usage usage;
	s64 late_ns; /* by how much its polls for the GIL have overrun, since that last changed hands */
	s64 blocked_since; /* when it began to wait for a lock, if it does so with the GIL */
	s64 blocked_ns; /* in such waits, in this hold */
	s64 held_up_ns; /* in this hold, inside the GIL's own code. That is long only if another thread had no CPU. */

	void *(*routine)(void *); /* with which it was created */
	void *argument;
	s64 created_at;
	u32 exit_rounds;
	u8 copies[COPIED_BLOCKS][BLOCK_BYTES];
};

/* This is 0 in a program that isn't watched, where the wrappers only pass their calls on. */
static struct unforked *unforked;

static struct {
	struct shared *shared;
	struct own_ring rings[RINGS];
	u64 spares; /* a bit for each slab of events that is kept mapped: see slabs.h */
	u32 has_locked_memory;
	struct arena lock_arena;
	struct arena seen_arena;
	u64 *seen; /* for each bucket of that table, the address of its entries or 0 */
	u64 forgotten_count; /* how many of the recorder's forgotten sites have been taken out of it */
	u32 seen_buckets_used;
	u32 seen_buckets; /* This and the next are copies, since any process can write to the originals. */
	u32 lock_buckets;
	u32 recorder_pid;
	u32 pid;
	u32 image;
	u32 interpreters_seen;
	u64 exec_hash; /* of what the kernel told this program at its start */
	u64 fingerprint; /* of its interpreter */
	u64 python_bias;
	struct span python_code;
	struct span python_data;
	s64 attached_slot; /* from the thread pointer to the attached thread state, on free-threaded builds */
	struct target target;
	pthread_key_t thread_key;
	u64 unmappings;
	u32 bypass; /* an `enum bypass`, or 0 */
	u32 bypass_sent_for; /* an image */
} process;

static int is_sandboxed; /* The job has restricted its system calls, so neither it nor a child is watched. */
static THREAD_LOCAL struct own_thread *self;

#define ENDED_THREAD ((struct own_thread *)1) /* `self`, once its thread's end has been sent */
#define has_self(me) ((me) > ENDED_THREAD)

static __always_inline int is_within(struct span span, u64 address, u64 size)
{
	return address - span.start < span.size && size <= span.size - (address - span.start);
}

static __always_inline s64 clock_now(void)
{
	struct timespec now;

	real.clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static __always_inline u64 own_registers(void)
{
	return (u64)self->registers;
}
