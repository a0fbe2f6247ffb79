/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Reads CPython's objects: thread states, frames, strings, and a thread's name. */
#pragma once

#include "events.h"
#include "gilscope.h"
#include "glibc.h"
#include "hash.h"
#include "helpers.h"
#include "memory.h"

#define POINTER_TAG_MASK 3ULL /* CPython keeps flags in the low bits of some pointers. */
#define FIRST_ENTRY_OWNER 3 /* From 3.12, a frame with this owner or a higher one runs no Python code. */

/* The bits of a string's state, counted from layout->str_kind_shift. Its kind is its bytes per character. */
#define STR_KIND_MASK 7
#define STR_COMPACT_BIT 3
#define STR_ASCII_BIT 4

#define MAX_ATTRIBUTES 48 /* This many of a Thread's attributes are searched for its name. */
#define HASHED_ENTRY_BYTES 24 /* Up to 3.10, a dict's entry is a hash, a key and a value. */
#define UNHASHED_ENTRY_BYTES 16 /* From 3.11, it is a key and a value if all keys are strings. */

/* Packs eight characters into a little-endian word, so that they can be compared at once. */
#define WORD(s) \
	((u64)s[0] | (u64)s[1] << 8 | (u64)s[2] << 16 | (u64)s[3] << 24 | (u64)s[4] << 32 | (u64)s[5] << 40 | \
	 (u64)s[6] << 48 | (u64)s[7] << 56)

/* Compares a word with a literal of at most seven characters. Bytes after the final NUL are ignored. */
#define IGNORED_BITS(s) (8 * (WORD_BYTES - sizeof(s)))
#define WORD_EQUALS(word, s) ((word) << IGNORED_BITS(s) == WORD((s "\0\0\0\0\0\0\0")) << IGNORED_BITS(s))

/* Returns what pthread_self() would return on the current thread. */
static __always_inline u64 own_pthread(struct hit *hit)
{
	return hit->thread->pointer + hit->target->pthread_offset;
}

/* Returns a thread-local variable's address on x86-64. `index` points to a module number and an offset. */
static __always_inline u64 tls_address(struct hit *hit, u64 index)
{
	/* A descriptor's second word is a distance below the thread pointer, or else a tls_index. */
	if (index & 1) {
		index = read_u64(index - 1 + WORD_BYTES);
		if ((s64)index < 0)
			return hit->thread->pointer + index;
	}
	return read_u64(read_u64(hit->thread->pointer + DTV_OFFSET) + DTV_ENTRY_BYTES * read_u64(index)) +
	       read_u64(index + WORD_BYTES);
}

/* Returns what PyGILState_GetThisThreadState() would return. At teardown that may point to freed memory. */
static __always_inline u64 bound_tstate(struct hit *hit)
{
	struct target *target = hit->target;
	u64 key = 0;

	if (target->tls_index)
		return read_u64(tls_address(hit, target->tls_index) + target->tstate_slot);
	if (!target->tstate_slot)
		return hit->thread->tstate;
	if (target->layout.runtime_tss_key >= 0)
		key = read_u32(target->runtime + target->layout.runtime_tss_key);
	if (key >= INLINE_TSS_KEYS)
		return hit->thread->tstate;
	return read_u64(hit->thread->pointer + target->tstate_slot + TSS_ENTRY_BYTES * key);
}

/* Returns the thread state with which this thread holds the GIL, or else the one that is bound to the thread. */
static __always_inline u64 own_tstate(struct hit *hit)
{
	return hit->thread->order.gil.lock ? hit->thread->tstate : bound_tstate(hit);
}

/* Returns the native id of the thread that a thread state belongs to. */
static __always_inline u32 native_id_of(struct target *target, u64 tstate)
{
	return read_u32(read_u64(tstate + target->layout.tstate_thread_id) + target->tid_offset);
}

/* Returns FLAG_NEW_CONTEXT if the thread has entered or left a contextvars.Context since it last asked, or 0. */
static __always_inline u32 context_flag(struct hit *hit, u64 tstate)
{
	u32 before = hit->thread->context_version;

	if (tstate)
		hit->thread->context_version = read_u32(tstate + hit->target->layout.tstate_context_version);
	return sign_bit(-(u64)(before ^ hit->thread->context_version)) * FLAG_NEW_CONTEXT;
}

/* Returns the address of a thread state's innermost Python frame, or 0. */
static __always_inline u64 top_frame(struct layout *layout, u64 tstate)
{
	u64 frame;

	/* Avoid reading address 0: a read that faults costs about a microsecond. */
	if (!tstate)
		return 0;
	frame = read_u64(tstate + layout->tstate_frame);
	return frame && layout->cframe_frame >= 0 ? read_u64(frame + layout->cframe_frame) : frame;
}

/* Copies a frame into step->frame with one read, for frame_field() to use. Returns false if there is none. */
static __always_inline int load_frame(struct target *target, struct step *step, u64 frame)
{
	return frame && !bpf_probe_read_user(step->frame, target->frame_size & (sizeof(step->frame) - 1), frame);
}

/* Returns the field at `offset` in the loaded frame. If the field is narrower than a word, cast the result. */
static __always_inline u64 frame_field(struct step *step, u64 offset)
{
	u64 index = offset / WORD_BYTES;

	barrier_var(index);
	return step->frame[index % FRAME_COPY_WORDS] >> (offset % WORD_BYTES) * 8;
}

/* Returns the address of the loaded frame's code object. */
static __always_inline u64 frame_code(struct layout *layout, struct step *step)
{
	return frame_field(step, layout->frame_code) & ~POINTER_TAG_MASK; /* From 3.14 it is a tagged _PyStackRef. */
}

/* Returns `hash` with the loaded frame's code object and instruction mixed into it. */
static __always_inline u64 mix_frame(struct layout *layout, struct step *step, u64 hash)
{
	return mix_hash(hash, frame_code(layout, step) ^ frame_field(step, layout->frame_instruction) << 32);
}

/* Returns the first eight bytes of an ASCII string object, to compare with a WORD(). */
static __always_inline u64 ascii_word(struct layout *layout, u64 string)
{
	return read_u64(string + layout->str_ascii_data);
}

/* Copies a string object's characters into `text`, as far as they fit. */
static __always_inline void read_text(struct layout *layout, struct text *text, u64 string)
{
	u64 state = read_u32(string + layout->str_state) >> layout->str_kind_shift;
	u64 size = read_u64(string + layout->str_length) * (state & STR_KIND_MASK);
	u64 ascii = state >> STR_ASCII_BIT & 1;

	barrier_var(ascii);
	string += layout->str_compact_data - ascii * (layout->str_compact_data - layout->str_ascii_data);
	/* A subclass of str is not compact, and keeps its characters elsewhere. It gets the width 0. */
	text->width = (state & STR_KIND_MASK) * (state >> STR_COMPACT_BIT & 1);
	barrier_var(size);
	if (size > TEXT_BYTES)
		size = TEXT_BYTES;
	barrier_var(size);
	text->size = size;
	bpf_probe_read_user(text->data, size, string);
}

/* Returns whether a string object is the path of the standard library's threading.py, as tracefile/stdlib.py does. */
static __always_inline int is_threading_file(struct layout *layout, u64 file)
{
	u64 length = read_u64(file + layout->str_length), name = file + length - (sizeof("threading.py") - 1);
	u64 folder = ascii_word(layout, name - WORD_BYTES); /* the end of it, with the slash */

	if (ascii_word(layout, name) != WORD("threadin"))
		return 0;
	if (name == file || folder >> 24 == WORD("/Lib/\0\0\0") || folder >> 24 == WORD(".zip/\0\0\0"))
		return 1;
	/* "python3." is followed by one to three characters: 9, 13 or 13t. */
	for (int shift = 8; shift <= 24; shift += 8)
		if ((folder >> shift & 0xFFFFFF) == WORD("n3.\0\0\0\0\0"))
			return folder >> 56 == '/';
	return 0;
}

/*
 * Returns whether the running function is one of those in threading.py that use a plain Lock as a signal:
 * wait, _set_tstate_lock or _wait_for_tstate_lock.
 */
static __always_inline int in_threading_wait(struct hit *hit)
{
	struct layout *layout = &hit->target->layout;
	u64 code = read_u64(top_frame(layout, own_tstate(hit)) + layout->frame_code) & ~POINTER_TAG_MASK;
	u64 name = ascii_word(layout, read_u64(code + layout->code_name));

	if (!WORD_EQUALS(name, "wait") && name != WORD("_set_tst") && name != WORD("_wait_fo"))
		return 0;
	return is_threading_file(layout, read_u64(code + layout->code_file));
}

/* Returns the address of the first key in a dict's table. Its value follows it, and up to 3.10 a hash comes first. */
static __always_inline u64 first_dict_key(struct layout *layout, u64 keys)
{
	if (layout->keys_size >= 0)
		return keys + layout->keys_indices + read_u64(keys + layout->keys_size) + WORD_BYTES;
	return keys + layout->keys_indices + (1ULL << read_u8(keys + layout->keys_log2_index_bytes));
}

static __always_inline u64 dict_entry_bytes(struct layout *layout)
{
	return layout->keys_size >= 0 ? HASHED_ENTRY_BYTES : UNHASHED_ENTRY_BYTES;
}

/* If `frame` runs Thread._bootstrap, returns the address of that Thread's `_name`. Otherwise returns 0. */
static __always_inline u64 thread_name(struct layout *layout, u64 frame, u64 code)
{
	u64 self, type, dict, keys, values, entry, stride;

	if (ascii_word(layout, read_u64(code + layout->code_name)) != WORD("_bootstr"))
		return 0;
	self = read_u64(frame + layout->frame_locals) & ~POINTER_TAG_MASK;
	type = read_u64(self + layout->object_type);
	if (layout->type_dict_offset >= 0)
		dict = read_u64(self + read_u64(type + layout->type_dict_offset));
	else
		dict = read_u64(self - layout->object_dict_before);
	/* On 3.12, an odd word is not a dict. It is the address of the values, less one. */
	if (dict && !(dict & 1)) {
		keys = read_u64(dict + layout->dict_keys);
		values = read_u64(dict + layout->dict_values);
	} else {
		keys = read_u64(type + layout->type_cached_keys);
		if (layout->object_inline_values >= 0)
			values = self + layout->object_inline_values;
		else if (layout->object_values_before >= 0)
			values = read_u64(self - layout->object_values_before);
		else
			values = dict + 1;
	}
	entry = first_dict_key(layout, keys);
	stride = dict_entry_bytes(layout);
#pragma nounroll
	for (u64 i = 0; i < MAX_ATTRIBUTES; i++, entry += stride)
		if (WORD_EQUALS(ascii_word(layout, read_u64(entry)), "_name"))
			return read_u64(values ? values + layout->values_items + WORD_BYTES * i : entry + WORD_BYTES);
	return 0;
}
