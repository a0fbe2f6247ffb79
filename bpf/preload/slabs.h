/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Maps the parts of the rings that this process writes to. The rings are large, and all that is mapped counts
 * against the job's RLIMIT_AS and RLIMIT_MEMLOCK.
 *
 * Of each segment, the process keeps only the first page, its *anchor*. mremap can map any other part from there.
 * Unlike shmat, that still works after the job has changed its user or its namespaces.
 *
 * A slab stays mapped while it is *pinned*: by each open chunk in it, by being its ring's current slab, and by being
 * a *spare*. Only a process that fills whole slabs with events has spares, and only while its memory has no limit.
 */
#pragma once

#include "state.h"

#define PINS_MASK (PAGE_BYTES - 1) /* A slab's entry is the address of its mapping, plus its count of pins. */
#define HOP_BYTES (512 << 10) /* On the way from an anchor to a slab, at most so much more is mapped. */
#define MAX_SPARES 64 /* the bits of process.spares */
#define ADVICE_POPULATE 22 /* MADV_POPULATE_READ, from Linux 5.14. Shared memory is then writable too. */

/* Returns one of the recorder's segments and its size, or 0 if it is out of reach. */
static void *attach_segment(int id, u64 *size)
{
	struct shmid_ds segment;
	void *memory;

	/* The creator's pid is another in any other PID namespace, and after the id has gone to a stranger. */
	if (shmctl(id, IPC_STAT, &segment) || segment.shm_cpid != process.recorder_pid)
		return 0;
	memory = shmat(id, 0, 0);
	if (memory == (void *)-1)
		return 0;
	madvise(memory, *size = segment.shm_segsz, MADV_DONTDUMP);
	return memory;
}

/* Maps `size` bytes of a segment, from `offset` on, and returns their address or 0. */
static u64 map_from_anchor(u64 anchor, u64 offset, u64 size)
{
	long address = anchor;
	u64 mapped = 0; /* With an old size of 0, mremap leaves the anchor in place. */

	system_call(SYS_munlock, anchor, 1); /* After mlockall, the new mapping would be locked too. */
	do {
		u64 hop = offset < HOP_BYTES ? offset : HOP_BYTES, kept = offset > hop ? getpagesize() : size;
		long moved = system_call(SYS_mremap, address, mapped, hop + kept, MREMAP_MAYMOVE);

		if (moved < 0) {
			if (mapped)
				system_call(SYS_munmap, address, mapped);
			return 0;
		}
		if (hop)
			system_call(SYS_munmap, moved, hop);
		address = moved + hop;
		mapped = kept;
		offset -= hop;
	} while (offset);
	return address;
}

/* Returns where a slab's chunks lie in their segment. */
static struct span place_of_slab(struct pool *pool, u32 slab)
{
	u64 chunk = (u64)slab * pool->chunks_per_slab % pool->chunks_per_segment;

	return (struct span){ chunk * pool->chunk_bytes, (u64)pool->chunks_per_slab * pool->chunk_bytes };
}

/* The same, in whole pages. */
static struct span pages_of_slab(struct pool *pool, u32 slab)
{
	struct span place = place_of_slab(pool, slab);
	u64 start = place.start & -(u64)getpagesize();

	return (struct span){ start, place.start + place.size - start };
}

static void unmap_slab(struct own_ring *ring, u32 slab, u64 entry)
{
	system_call(SYS_munmap, entry & ~PINS_MASK, pages_of_slab(&ring->pool, slab).size);
}

/* Pins a slab, and returns the address of its first chunk, or 0 if there is no room to map it. */
static u8 *pin_slab(struct own_ring *ring, u32 slab)
{
	struct span pages = pages_of_slab(&ring->pool, slab);
	u64 anchor = ring->anchors[(u64)slab * ring->pool.chunks_per_slab / ring->pool.chunks_per_segment];
	u64 entry, fresh = 0;

	do {
		entry = load_acquire(ring->slabs[slab]);
		if (!entry && !fresh && !(anchor && (fresh = map_from_anchor(anchor, pages.start, pages.size))))
			return 0;
	} while (!__sync_bool_compare_and_swap(&ring->slabs[slab], entry, (entry ?: fresh) + 1));
	if (entry && fresh) /* Another thread was faster. */
		unmap_slab(ring, slab, fresh);
	return (u8 *)((entry ?: fresh) & ~PINS_MASK) + (place_of_slab(&ring->pool, slab).start - pages.start);
}

static void unpin_slab(struct own_ring *ring, u32 slab)
{
	u64 entry = __atomic_sub_fetch(&ring->slabs[slab], 1, __ATOMIC_ACQ_REL);

	if (!(entry & PINS_MASK) && __sync_bool_compare_and_swap(&ring->slabs[slab], entry, 0))
		unmap_slab(ring, slab, entry);
}

/* Makes a pinned slab the one in which this process looks first for a free chunk. */
static void make_current(struct own_ring *ring, u32 slab)
{
	pin_slab(ring, slab);
	unpin_slab(ring, __atomic_exchange_n(&ring->current, slab, __ATOMIC_ACQ_REL));
}

static void drop_spares(void)
{
	for (u64 spares = __atomic_exchange_n(&process.spares, 0, __ATOMIC_ACQ_REL); spares; spares &= spares - 1)
		unpin_slab(&process.rings[RING_EVENTS], __builtin_ctzll(spares));
}

/* Makes a pinned slab of events cheap to fill, now and next time. A fault for each page would cost more than that. */
static void prepare_busy_slab(u32 slab, u8 *chunks)
{
	struct own_ring *ring = &process.rings[RING_EVENTS];
	u64 bit = slab < MAX_SPARES ? 1ULL << slab : 0;
	struct rlimit limit = {};

	system_call(SYS_prlimit64, 0, RLIMIT_AS, 0, &limit);
	if (limit.rlim_cur != RLIM_INFINITY || process.has_locked_memory) {
		drop_spares();
		bit = 0;
	}
	if (load_acquire(process.spares) & bit)
		return;
	system_call(SYS_madvise, chunks, place_of_slab(&ring->pool, slab).size, ADVICE_POPULATE);
	pin_slab(ring, slab);
	if (!bit || __atomic_fetch_or(&process.spares, bit, __ATOMIC_ACQ_REL) & bit)
		unpin_slab(ring, slab);
}

static u32 slab_count(struct pool *pool)
{
	return (pool->count + pool->chunks_per_slab - 1) / pool->chunks_per_slab;
}

/* In a forked child, drops the pins of the parent's open chunks and spares. */
static void unpin_inherited_slabs(void)
{
	process.spares = 0;
	for (struct own_ring *ring = process.rings; ring < process.rings + RINGS; ring++) {
		for (u32 slab = 0; slab < slab_count(&ring->pool); slab++) {
			u64 entry = ring->slabs[slab];

			if (entry && slab != ring->current)
				unmap_slab(ring, slab, entry);
			if (entry)
				ring->slabs[slab] = slab == ring->current ? (entry & ~PINS_MASK) + 1 : 0;
		}
	}
}

/* Anchors every ring and maps its first slab, so that a job which has run out of memory can still be recorded. */
static int open_rings(void)
{
	for (int i = 0; i < RINGS; i++) {
		struct own_ring *ring = &process.rings[i];

		ring->pool = process.shared->pools[i];
		ring->owners = (u32 *)((u8 *)process.shared + ring->pool.owners);
		for (u32 n = 0; n < MAX_SEGMENTS_PER_RING && (u64)n * ring->pool.chunks_per_segment < ring->pool.count; n++) {
			u64 size = 0, anchor = ring->anchors[n] = (u64)attach_segment(ring->pool.segments[n], &size);

			if (size > getpagesize())
				system_call(SYS_munmap, anchor + getpagesize(), size - getpagesize());
		}
		if (!(ring->slabs = map_zeros(0, slab_count(&ring->pool) * sizeof(u64))) || !pin_slab(ring, 0))
			return 0;
	}
	return 1;
}
