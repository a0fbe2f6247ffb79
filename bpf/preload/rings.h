/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Writes records into the chunks that shared.h describes. Nothing here waits: if no chunk is free, it fails. */
#pragma once

#include "slabs.h"
#include "state.h"
#include "tables.h"

#include "../maps.h"
#include "../notes.h"

#define FULL_RING_PAUSE_NS 1000000

static void report_new_modules(void);

static __always_inline u64 bytes_written(struct writer *writer)
{
	return writer->next - (u8 *)(writer->chunk + 1);
}

static void close_chunk(int ring, struct chunk *chunk, u32 slab, u64 used)
{
	store_release(chunk->used, used);
	store_release(chunk->stamp, __atomic_add_fetch(&process.shared->stamps, 1, __ATOMIC_SEQ_CST));
	unpin_slab(&process.rings[ring], slab);
}

static void close_writer(struct writer *writer)
{
	struct chunk *chunk = writer->chunk;
	u64 used = chunk ? bytes_written(writer) : 0;

	writer->chunk = 0;
	writer->next = writer->end = 0;
	if (chunk && chunk == self->held_back) {
		self->held_back_used = used;
		self->held_back_slab = writer->slab;
	} else if (chunk) {
		close_chunk(writer - self->writers, chunk, writer->slab, used);
	}
}

/* Gives a writer the lowest free one of a slab's first `count` chunks. Returns 1, or 0 if none is free, or -ENOMEM. */
static int claim_in_slab(struct own_ring *ring, struct writer *writer, u32 slab, u32 count)
{
	struct pool *pool = &ring->pool;
	u64 first = (u64)slab * pool->chunks_per_slab, end = first + count < pool->count ? first + count : pool->count;
	u32 *owners = ring->owners;

	for (u64 i = first; i < end; i++) {
		u8 *chunks;

		if (__atomic_load_n(&owners[i], __ATOMIC_RELAXED) || !__sync_bool_compare_and_swap(&owners[i], 0, process.image))
			continue;
		if (!(chunks = pin_slab(ring, slab))) {
			store_release(owners[i], 0);
			return -ENOMEM;
		}
		if (slab != load_acquire(ring->current)) {
			make_current(ring, slab);
			if (ring == &process.rings[RING_EVENTS])
				prepare_busy_slab(slab, chunks);
		}
		writer->slab = slab;
		writer->chunk = (struct chunk *)(chunks + (i - first) * pool->chunk_bytes);
		writer->next = (u8 *)(writer->chunk + 1);
		writer->end = (u8 *)writer->chunk + pool->chunk_bytes;
		return 1;
	}
	return 0;
}

/*
 * Gives the thread a new chunk, and returns whether there was one. Mapping a slab takes time, so the current one is
 * used up first. The next is the lowest whose first chunk is free, which no other process is likely to be filling.
 */
static NOT_INLINED int claim_chunk(int index)
{
	struct writer *writer = &self->writers[index];
	struct own_ring *ring = &process.rings[index];
	u32 whole = ring->pool.chunks_per_slab, slabs = slab_count(&ring->pool);
	int result;

	close_writer(writer);
	forget_dropped_sites();
	if (self->hit.now < writer->retry_at)
		return 0;
	result = claim_in_slab(ring, writer, load_acquire(ring->current), whole);
	for (u32 slab = 0; !result && slab < slabs; slab++)
		result = claim_in_slab(ring, writer, slab, 1);
	for (u32 slab = 0; !result && slab < slabs; slab++)
		result = claim_in_slab(ring, writer, slab, whole);
	if (result > 0)
		return 1;
	writer->retry_at = self->hit.now + FULL_RING_PAUSE_NS;
	if (system_call(SYS_kill, process.recorder_pid, 0) == -ESRCH)
		store_release(process.shared->stopped, 1);
	return 0;
}

static __always_inline void *reserve(int ring, u64 size)
{
	struct writer *writer = &self->writers[ring];

	if (unlikely(writer->end - writer->next < size) && (!claim_chunk(ring) || writer->end - writer->next < size))
		return 0;
	writer->next += size;
	return writer->next - size;
}

static void *reserve_with_head(int ring, u64 size)
{
	struct record_head *head = reserve(ring, sizeof(*head) + ((size + 7) & -8ULL));

	if (!head)
		return 0;
	*head = (struct record_head){ .size = size };
	return head + 1;
}

static void bpf_ringbuf_discard(void *record, u64 flags)
{
	((struct record_head *)record)[-1].discarded = 1;
}

static __always_inline void publish(struct writer *writer)
{
	if (writer->chunk)
		store_release(writer->chunk->used, bytes_written(writer));
}

static __always_inline void *reserve_event(void)
{
	return reserve(RING_EVENTS, sizeof(struct event));
}

static __always_inline long output_order(void *order, u64 size)
{
	void *record = reserve_with_head(RING_ORDERS, size);

	if (!record)
		return -ENOSPC;
	memcpy(record, order, size);
	publish(&self->writers[RING_ORDERS]);
	return 0;
}

static __always_inline void *reserve_capture(u64 size)
{
	void *record;

	if (!self->writers[RING_CAPTURES].chunk)
		report_new_modules();
	record = reserve_with_head(RING_CAPTURES, size);
	/* Its code objects are sent while it is still being filled in, and may need further chunks. */
	if (record && size == sizeof(struct capture))
		self->held_back = self->writers[RING_CAPTURES].chunk;
	return record;
}

/* Hands over the chunks of a capture. They are large, so no thread keeps one. */
static NOT_INLINED void close_captures(struct own_thread *me)
{
	close_writer(&me->writers[RING_CAPTURES]);
	if (me->held_back)
		close_chunk(RING_CAPTURES, me->held_back, me->held_back_slab, me->held_back_used);
	me->held_back = 0;
}

static __always_inline u64 query_captures(u64 property)
{
	struct pool *pool = &process.rings[RING_CAPTURES].pool;
	u32 *owners = process.rings[RING_CAPTURES].owners;
	u64 count = property == BPF_RB_RING_SIZE ? pool->count : 0;

	for (u32 i = 0; property == BPF_RB_AVAIL_DATA && i < pool->count; i++)
		count += owners[i] != 0;
	return count * pool->chunk_bytes;
}

/* Returns a note about the current thread for the caller to adjust, or 0. end_note() must follow either way. */
static struct note *begin_note(u32 what, u32 arg)
{
	struct own_thread *me = self;
	struct note *note = reserve_with_head(RING_NOTES, sizeof(*note));

	if (!note) {
		count_loss(me->hit.settings, CAUSE_RING, me->hit.now);
		return 0;
	}
	*note = (struct note){ .what = what, .image = process.image, .time = me->hit.now, .pid = process.pid, .arg = arg };
	note->tid = note->ns_tid = me->thread.tid;
	note->address = (u64)&me->thread;
	system_call(SYS_prctl, PR_GET_NAME, note->name);
	return note;
}

static void end_note(void)
{
	close_writer(&self->writers[RING_NOTES]);
}

static void send_note(struct hit *hit, u32 what, u32 image, u64 task, u32 arg, u64 wakeup)
{
	begin_note(what, arg);
	end_note();
}
