/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Reads memory for the shared rules, which follow pointers that may be wrong. A bad read must not crash the job.
 * So the kernel makes each read, unless one of these shows that the address is mapped:
 *
 * - It is in the thread's stack or its own variables, the interpreter's data, or the page of the call's lock.
 * - The thread is attached to the interpreter, so nobody frees what its frames refer to. And the kernel has read
 *   from that page since the last call of munmap.
 */
#pragma once

#include "state.h"

#include "../glibc.h"
#include "../python.h"

#define page_of(address) ((address) & -PAGE_BYTES)

/* Has the kernel copy from this process, and returns whether all of it could be read. */
static int copy_safely(void *out, u64 size, u64 address)
{
	struct iovec to = { out, size }, from = { (void *)address, size };

	/* The thread's id serves even after the main thread has exited. */
	return system_call(SYS_process_vm_readv, self->thread.tid, &to, 1, &from, 1) == size;
}

/* Returns whether the thread runs in the interpreter, with a thread state that can't have been freed. */
static __always_inline int is_attached(struct own_thread *me)
{
	struct target *target = &process.target;
	u64 tstate = me->thread.order.gil.lock ? me->thread.tstate : 0;

	if (process.attached_slot)
		tstate = *(u64 *)(me->thread.pointer + process.attached_slot);
	return tstate && target->tstate_slot && !*(u64 *)(target->runtime + target->layout.runtime_finalizing) &&
	       tstate == bound_tstate(&me->hit);
}

/* Lets the reads that follow rely on the thread's being attached, if it is. */
static __always_inline void trust_python(struct own_thread *me)
{
	u64 unmappings = load_acquire(process.unmappings);

	me->may_read_python = is_attached(me);
	if (unlikely(me->checked_since != unmappings) && me->may_read_python) {
		memset(me->checked, 0, sizeof(me->checked));
		me->checked_since = unmappings;
	}
}

static __always_inline u64 *checked_entry(struct own_thread *me, u64 address)
{
	return &me->checked[address / PAGE_BYTES % CHECKED_PAGES];
}

/* Reads through the kernel. A small read brings its whole block, which serves until the end of the hit. */
static NOT_INLINED long read_slowly(void *out, u32 size, u64 address)
{
	struct own_thread *me = self;
	u64 block = address & -BLOCK_BYTES, index = block / BLOCK_BYTES % COPIED_BLOCKS;

	if (address < PAGE_BYTES)
		goto fail;
	if (address - block + size > BLOCK_BYTES) {
		if (!copy_safely(out, size, address))
			goto fail;
	} else {
		if (!me->has_copies)
			memset(me->copied_from, 0, sizeof(me->copied_from));
		me->has_copies = 1;
		if (me->copied_from[index] != block)
			me->copied_from[index] = copy_safely(me->copies[index], BLOCK_BYTES, block) ? block : 0;
		if (!me->copied_from[index])
			goto fail;
		memcpy(out, me->copies[index] + (address - block), size);
	}
	if (me->may_read_python && size)
		*checked_entry(me, address) = page_of(address) | 1;
	return 0;
fail:
	memset(out, 0, size);
	return -EFAULT;
}

static __always_inline int is_mapped(struct own_thread *me, u64 address, u32 size)
{
	struct span variables = { me->thread.pointer + process.target.tstate_slot, WORD_BYTES };
	u64 page = page_of(address) | 1; /* The bit tells page 0 from no page. */

	if (address % PAGE_BYTES + size <= PAGE_BYTES &&
	    (page == me->object_page || (me->may_read_python && page == *checked_entry(me, address))))
		return 1;
	if (process.target.layout.runtime_tss_key >= 0)
		variables.size += (INLINE_TSS_KEYS - 1) * TSS_ENTRY_BYTES;
	return is_within(process.python_data, address, size) || is_within(me->live_stack, address, size) ||
	       is_within(variables, address, size);
}

static __always_inline long bpf_probe_read_user(void *out, u32 size, u64 address)
{
	if (unlikely(!is_mapped(self, address, size)))
		return read_slowly(out, size, address);
	__builtin_memcpy(out, (void *)address, size);
	return 0;
}

static long bpf_probe_read_user_str(void *out, u32 size, u64 address)
{
	char *text = out;
	u32 length = 0;

	while (length < size - 1 && !read_slowly(text + length, 1, address + length) && text[length])
		length++;
	text[length] = 0;
	return length + 1;
}

/* Looking for a GIL around every mutex would take a system call each. So only the interpreter's are looked at. */
static __always_inline int is_worth_reading(u64 address)
{
	return is_within(process.python_data, address, 1) ||
	       is_within(process.python_code, return_address(self->registers, self->registers[REG_SP]), 1);
}
