/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Captures a stack: the registers, the native stack's pages and the Python frames. The frames' names are sent
 * too, since the process may be dead by the time the recorder reads the ring.
 */
#pragma once

#include "cpu.h"
#include "events.h"
#include "gilscope.h"
#include "hash.h"
#include "helpers.h"
#include "maps.h"
#include "memory.h"
#include "plan.h"
#include "python.h"
#include "sites.h"

#ifdef GILSCOPE_PRELOAD
#define describe_files(settings, capture) (capture->files = 0) /* It sees only waits on futexes. */
#else
#include "descriptors.h"
#endif

#define SHORT_STACK_PAGES 2
#define STR_HASH_AFTER_LENGTH_BYTES 8 /* A string's cached hash follows its length. */

/* Sets where the thread is in a step, from the struct pt_regs at the kernel address `registers`. */
static __always_inline void set_step_position(struct step *step, u64 registers)
{
	step->ip = saved_register(registers, REG_IP);
	step->sp = saved_register(registers, REG_SP);
	step->bp = saved_register(registers, REG_BP);
}

/* Records that a site or a code object has been sent. */
static __always_inline void mark_seen(u64 key)
{
	struct seen once = { .count = 1 };

	update_seen(&key, &once);
}

/*
 * Sends `size` bytes of the process's memory, but no more than `room`, which must be a constant. Returns 1 if
 * they were sent, 0 if the memory can't be read, and -1 if the ring is full.
 */
static __always_inline int send_blob(u32 what, u64 key, s64 time, u64 address, u64 size, u64 room)
{
	struct blob *blob = reserve_capture(sizeof(*blob) + room);
	u64 read;

	if (!blob)
		return -1;
	blob->what = what;
	blob->key = key;
	blob->time = time;
	barrier_var(size);
	if (size > room)
		size = room;
	barrier_var(size);
	blob->size = size;
	/* A branch here triples what Linux 6.1's verifier walks, since this runs in loops. */
	read = 1 - sign_bit(bpf_probe_read_user(blob + 1, size, address));
	blob->size *= read;
	bpf_ringbuf_submit(blob, BPF_RB_NO_WAKEUP);
	return read;
}

/*
 * Returns the key of a code object, which is never 0. The address alone is not enough: a module's code is
 * freed after its import, and the next module's takes its place.
 */
static __always_inline u64 code_key(struct hit *hit, u64 code)
{
	struct layout *layout = &hit->target->layout;
	u64 key = mix_hash(hit->thread->image, code), field;

	key = mix_hash(key, read_u64(code + layout->code_qualname));
	key = mix_hash(key, read_u32(code + layout->code_first_line));
	field = read_u64(code + layout->code_line_table);
	key = mix_hash(key, field ^ read_u64(field + layout->var_size) << ADDRESS_BITS);
	field = read_u64(code + layout->code_file);
	return mix_hash(key, field ^ read_u64(field + layout->str_length + STR_HASH_AFTER_LENGTH_BYTES)) | 1;
}

/* Sends a code object's line table, name and file. Returns false if the ring is full. */
static __always_inline int send_code(struct layout *layout, struct new_code *code)
{
	u64 table = read_u64(code->address + layout->code_line_table), size = read_u64(table + layout->var_size);
	struct code *names;

	table += layout->bytes_data;
	if ((size <= SMALL_TABLE_BYTES ? send_blob(WHAT_TABLE, code->key, 0, table, size, SMALL_TABLE_BYTES) :
					 send_blob(WHAT_TABLE, code->key, 0, table, size, LARGE_TABLE_BYTES)) < 0)
		return 0;
	barrier();
	names = reserve_capture(sizeof(*names));
	if (!names)
		return 0;
	names->what = WHAT_CODE;
	names->first_line = read_u32(code->address + layout->code_first_line);
	names->key = code->key;
	read_text(layout, &names->name, read_u64(code->address + layout->code_qualname));
	read_text(layout, &names->file, read_u64(code->address + layout->code_file));
	bpf_ringbuf_submit(names, BPF_RB_NO_WAKEUP);
	return 1;
}

/* Sends the code objects that a capture lists as new. Returns false if the ring had no room for one of them. */
static __always_inline int send_codes(struct layout *layout, struct step *step, struct capture *capture)
{
	step->arg = 1; /* The result is kept in a map, where the verifier doesn't track it. */
#pragma nounroll
	for (int i = 0; i < MAX_NEW_CODES; i++) {
		u64 index, key;

		barrier();
		index = --capture->new_count;
		barrier_var(index);
		if (index >= MAX_NEW_CODES)
			break;
		if (send_code(layout, &capture->new_codes[index]))
			continue;
		key = capture->new_codes[index].key;
		delete_seen(&key);
		step->arg = 0;
	}
	barrier();
	return step->arg;
}

/*
 * Returns how many pages of native stack this step may send.
 *
 * Most stacks are those of plain acquires, and most of those will come again. As the ring fills, they get
 * shorter and then stop. That leaves room for what happens only once: a crash, a fork, a wait that never ends.
 */
static __always_inline u64 stack_page_budget(struct step *step)
{
	u64 used = query_captures(BPF_RB_AVAIL_DATA), quarter = query_captures(BPF_RB_RING_SIZE) / 4;

	if ((step->type != TYPE_ACQUIRE && step->type != TYPE_RUNNING) || step->request.kind == KIND_GIL || used < quarter)
		return MAX_PAGES;
	return used < 3 * quarter ? SHORT_STACK_PAGES : 0;
}

/*
 * Sends the native stack. It goes page by page, since a read that passes the stack's end fails as a whole.
 * Returns false if the ring is full.
 */
static __always_inline int send_stack(struct hit *hit, struct step *step)
{
	u64 address = step->sp;

	step->arg = stack_page_budget(step); /* The count is kept in a map, where the verifier doesn't track it. */
	verifier_checkpoint();
	if (!step->arg)
		return 0;
#pragma nounroll
	for (int i = 0; i < MAX_PAGES; i++) {
		u64 size = STACK_PAGE_BYTES - (address & (STACK_PAGE_BYTES - 1));
		int sent = send_blob(WHAT_PAGE, step->request.site, hit->now, address, size, STACK_PAGE_BYTES);

		if (sent < 0)
			return 0;
		if (!sent || hit->thread->pointer - address < size || !--step->arg)
			break;
		address += size;
		barrier_var(address);
	}
	return 1;
}

/* Returns 1 if this CPython has the field at a layout's `offset`, and otherwise 0, without a branch. */
static __always_inline u64 has_field(s64 offset)
{
	return sign_bit(~offset);
}

/* Returns the address from which the loaded frame's instruction counts, or 0 if that is already an index. */
static __always_inline u64 bytecode_of(struct layout *layout, struct step *step, u64 code)
{
	if (layout->frame_tlbc < 0)
		return has_field(layout->code_bytecode) * (code + layout->code_bytecode);
	/* Free-threaded 3.14 gives threads their own bytecode, in a _PyCodeArray: a size, then pointers. */
	return read_u64(read_u64(code + layout->code_tlbc) + WORD_BYTES +
			WORD_BYTES * (u64)(u32)frame_field(step, layout->frame_tlbc));
}

/* Fills in a capture's frames, and lists the code objects that the recorder has not been sent yet. */
static __always_inline void walk_frames(struct hit *hit, struct step *step, struct capture *capture)
{
	struct layout *layout = &hit->target->layout;

	step->outer_frame = 0;
	step->hash = hit->thread->image;
	capture->depth = capture->new_count = 0;
	/* `cut` holds the next frame to read, so it ends as 0 if the walk reaches the outermost one. */
	capture->cut = top_frame(layout, step->tstate);
#pragma nounroll
	for (u64 i = 0; i < MAX_FRAMES; i++) {
		struct frame *frame = &capture->frames[i];
		u64 key, slot;

		barrier();
		if (!load_frame(hit->target, step, capture->cut))
			break;
		if (i < DEEP_FRAMES)
			step->hash = mix_frame(layout, step, step->hash);
		capture->depth = i + 1;
		frame->address = capture->cut;
		frame->code = 0;
		frame->entry = 1;
		capture->cut = frame_field(step, layout->frame_previous);
		if (has_field(layout->frame_owner) * (u8)frame_field(step, layout->frame_owner) >= FIRST_ENTRY_OWNER)
			continue;
		/* Before 3.11, every frame is an entry. */
		frame->entry = has_field(layout->frame_is_entry) * (u8)frame_field(step, layout->frame_is_entry) +
			       1 - has_field(layout->code_bytecode);
		step->outer_frame = frame->address;
		step->outer_code = frame_code(layout, step);
		frame->code = code_key(hit, step->outer_code);
		barrier();
		frame->instruction = frame_field(step, layout->frame_instruction) -
				     bytecode_of(layout, step, step->outer_code);
		barrier();
		key = frame->code;
		if (lookup_seen(&key))
			continue;
		/* If the list is full, this code object is sent with a later stack. */
		slot = capture->new_count;
		barrier_var(slot);
		if (slot >= MAX_NEW_CODES)
			continue;
		capture->new_codes[slot].address = step->outer_code;
		capture->new_codes[slot].key = frame->code;
		capture->new_count = slot + 1;
		mark_seen(frame->code);
	}
	barrier();
}

/* Fills in the system call of a WAIT's capture. */
static __always_inline void describe_call(struct hit *hit, struct step *step, struct capture *capture)
{
	capture->call = step->call;
	__builtin_memcpy(capture->arguments, step->arguments, sizeof(step->arguments));
	capture->flags = step->request.flags;
	capture->is_main = hit->thread->tid == hit->thread->pid;
	barrier();
	describe_files(hit->settings, capture);
}

/* Fills in what a capture says besides its stack: the event, the critical sections and any text. */
static __always_inline void describe_step(struct layout *layout, struct step *step, struct capture *capture)
{
	u64 section = layout->tstate_section >= 0 && step->tstate ? read_u64(step->tstate + layout->tstate_section) : 0;

	for (int i = 0; i < MAX_SECTIONS; i++) {
		section &= ~POINTER_TAG_MASK;
		capture->sections[i] = section;
		section = section ? read_u64(section) : 0; /* Its first field, _cs_prev, is the enclosing section. */
	}
	capture->type = step->type;
	capture->kind = step->request.kind;
	capture->ns_tid = step->ns_tid;
	capture->text.width = 0;
	barrier();
	if (step->type == TYPE_GIL_ENABLED) {
		read_text(layout, &capture->text, step->text);
	} else if (step->type == TYPE_THROW || step->type == TYPE_LABEL) {
		capture->text.width = 1;
		capture->text.size = bpf_probe_read_user_str(capture->text.data, TEXT_BYTES, step->text) - 1;
	}
}

/*
 * Sends the stack of step->tstate. The site is marked as seen only once the ring has all of it. `asleep` is as in
 * run_step().
 */
static __always_inline void send_capture(struct hit *hit, struct step *step, const int asleep)
{
	struct layout *layout = &hit->target->layout;
	struct capture *capture;
	u64 name;

	if (step->actions & DO_NATIVE_STACK && !send_stack(hit, step))
		goto full;
	verifier_checkpoint();
	capture = reserve_capture(sizeof(*capture));
	if (!capture)
		goto full;
	walk_frames(hit, step, capture);
	if (!send_codes(layout, step, capture)) {
		bpf_ringbuf_discard(capture, BPF_RB_NO_WAKEUP);
		goto full;
	}
	barrier();
	capture->what = WHAT_CAPTURE;
	capture->image = hit->thread->image;
	capture->time = hit->now;
	capture->sp = 0;
	if (step->actions & DO_NATIVE_STACK) {
		capture->sp = step->sp;
		bpf_probe_read_kernel(capture->registers, WORD_BYTES * CAPTURED_REGS_WORDS,
				      bpf_task_pt_regs(bpf_get_current_task_btf()));
	} else if (step->request.site && step->type == TYPE_SAMPLE) {
		/* Another thread's frames may have changed since they were hashed, so use the hash of those read. */
		step->request.site = step->hash | 1;
	}
	capture->site = step->request.site;
	describe_step(layout, step, capture);
	if (asleep)
		describe_call(hit, step, capture);
	capture->thread_name.width = 0;
	barrier();
	name = step->outer_frame ? thread_name(layout, step->outer_frame, step->outer_code) : 0;
	if (name)
		read_text(layout, &capture->thread_name, name);
	bpf_ringbuf_submit(capture, BPF_RB_NO_WAKEUP);
	mark_seen(step->request.site);
	return;
full:
	count_loss(hit->settings, CAUSE_STACK, hit->now);
}
