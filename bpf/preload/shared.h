/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Defines the memory that the recorder shares with every process of the job. tracer/sources/abi.py parses this
 * file as it does gilscope.h.
 *
 * A ring is a pool of *chunks*. A thread claims a free chunk, and is its only writer until it closes it. So no
 * thread waits for another, and one that is killed in the middle of a record holds nobody up.
 *
 * The chunks lie in System V segments of their own. A process maps only the runs of chunks, or *slabs*, that it is
 * writing to: see slabs.h. All else is in one small segment, which every process maps.
 */
#pragma once

#include "../gilscope.h"

#define MAX_INTERPRETERS 64
#define MAX_HOOKS 16
#define WAYS 8 /* entries in one bucket of a table */
#define RINGS 4
#define MAX_SEGMENTS_PER_RING 16
#define MAX_FORGOTTEN 8192

enum ring { RING_EVENTS = 0, RING_ORDERS = 1, RING_NOTES = 2, RING_CAPTURES = 3 };

/* A note of the library's own, after those of `enum what`. Some locks can't be seen, and its `arg` says why. */
enum own_what { WHAT_BYPASSED = 32 };
enum bypass { BYPASS_NAMESPACE = 1, BYPASS_BINDING = 2 };

/* The start of a chunk. Its records follow. */
struct chunk {
	u64 used; /* the bytes of finished records */
	u64 stamp; /* 0 while it is open. Chunks get rising stamps as they are closed. */
};

/* What comes before each record, except an event. A record is padded to a multiple of 8 bytes. */
struct record_head {
	u32 size;
	u32 discarded;
};

/* Where a ring lies. */
struct pool {
	u64 owners; /* the offset of a u32 for each chunk: the image that has claimed it, or 0 */
	u32 count;
	u32 chunk_bytes;
	u32 chunks_per_slab;
	u32 chunks_per_segment; /* a whole number of slabs, and of pages */
	s32 segments[MAX_SEGMENTS_PER_RING]; /* their ids */
};

/* The entries of one bucket of the `locks` table. The key is the lock's address. */
struct lock_entries {
	u64 keys[WAYS];
	struct lock values[WAYS];
};

/* One bucket of the `locks` table, which each process keeps to itself. */
struct lock_bucket {
	u64 entries; /* their address, or 0 until the bucket is first used */
};

/* A method of Lock or RLock that the library puts itself in front of. Addresses are those of the file. */
struct hook {
	u64 slot; /* the ml_meth of its PyMethodDef */
	u64 function;
	u32 op;
	u32 hint;
};

/* What the recorder has worked out about one build of CPython. Addresses are those of the file. */
struct interpreter {
	u64 fingerprint;
	u64 lock_dealloc; /* 0 where a lock wraps a semaphore, whose end shows in libc */
	u64 rlock_dealloc;
	u64 attached_index; /* This and the next are like tls_index and tstate_slot, for the attached thread state. */
	s64 attached_slot;
	u64 hook_count;
	struct hook hooks[MAX_HOOKS];
	struct target target;
};

/* The start of the segment that every process maps. */
struct shared {
	u32 stopped; /* 1 once the recording has ended */
	u32 interpreter_count;
	u32 seen_buckets;
	u32 lock_buckets;
	struct pool pools[RINGS];
	struct settings settings;
	struct loss losses[CAUSES];
	u64 stamps; /* the last that was given to a chunk */
	struct interpreter interpreters[MAX_INTERPRETERS];
	u64 forgotten_count;
	u64 forgotten[MAX_FORGOTTEN]; /* the latest sites whose stacks the recorder has dropped, in a circle */
};
