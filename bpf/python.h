/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Reading CPython's objects: thread states, frames, strings, and a thread's name. */
#pragma once

#define MAX_ATTRIBUTES 48
#define MAX_TSS_KEY 32 /* glibc keeps the first 32 keys inside struct pthread */
#define FIRST_ENTRY_OWNER 3 /* from 3.12, a frame with this owner or above runs no Python code */

/* Eight characters, as a little-endian word. */
#define WORD(s) \
	((u64)s[0] | (u64)s[1] << 8 | (u64)s[2] << 16 | (u64)s[3] << 24 | (u64)s[4] << 32 | (u64)s[5] << 40 | \
	 (u64)s[6] << 48 | (u64)s[7] << 56)

INLINE u64 pthread_self(struct here *here)
{
	return here->thread->pointer + here->target->pthread_offset;
}

/* __tls_get_addr on x86-64: the thread's vector of blocks follows its pointer. `index` is a module and an offset. */
INLINE u64 tls_address(struct here *here, u64 index)
{
	return user64(user64(here->thread->pointer + 8) + 16 * user64(index)) + user64(index + 8);
}

/* PyGILState_GetThisThreadState(). At teardown it may point to freed memory. */
INLINE u64 bound_tstate(struct here *here)
{
	struct target *target = here->target;
	u64 key = 0;

	if (target->tls_index)
		return user64(tls_address(here, target->tls_index) + target->tstate_slot);
	if (!target->tstate_slot)
		return here->thread->tstate;
	if (target->layout.runtime_tss_key >= 0)
		key = user32(target->runtime + target->layout.runtime_tss_key);
	if (key >= MAX_TSS_KEY)
		return here->thread->tstate;
	return user64(here->thread->pointer + target->tstate_slot + 16 * key);
}

INLINE u64 own_tstate(struct here *here)
{
	return here->thread->order.gil.lock ? here->thread->tstate : bound_tstate(here);
}

INLINE u32 native_id_of(struct target *target, u64 tstate)
{
	return user32(user64(tstate + target->layout.tstate_thread_id) + target->tid_offset);
}

INLINE u64 top_frame(struct layout *layout, u64 tstate)
{
	u64 frame;

	/* A read that faults costs about a microsecond. */
	if (!tstate)
		return 0;
	frame = user64(tstate + layout->tstate_frame);
	return frame && layout->cframe_frame >= 0 ? user64(frame + layout->cframe_frame) : frame;
}

/* One read for all of a frame's fields, which the functions below then pick out. */
INLINE int load_frame(struct target *target, struct step *step, u64 frame)
{
	return frame && !read_user(step->frame, target->frame_size & (sizeof(step->frame) - 1), frame);
}

INLINE u64 frame_field(struct step *step, u64 offset)
{
	u64 index = offset >> 3;

	PIN(index);
	return step->frame[index & 15] >> (offset & 7) * 8;
}

INLINE u64 frame_code(struct layout *layout, struct step *step)
{
	return frame_field(step, layout->frame_code) & ~3ULL; /* a tagged _PyStackRef from 3.14 */
}

INLINE u64 mix_frame(struct layout *layout, struct step *step, u64 hash)
{
	return mix(hash, frame_code(layout, step) ^ frame_field(step, layout->frame_instruction) << 32);
}

INLINE u64 ascii_word(struct layout *layout, u64 string)
{
	return user64(string + layout->str_ascii_data);
}

INLINE void read_text(struct layout *layout, struct text *text, u64 string)
{
	u64 state = user32(string + layout->str_state) >> layout->str_kind_shift;
	u64 size = user64(string + layout->str_length) * (state & 7);
	u64 ascii = state >> 4 & 1;

	PIN(ascii);
	string += layout->str_compact_data - ascii * (layout->str_compact_data - layout->str_ascii_data);
	/* A subclass of str is not compact, and keeps its characters elsewhere: width 0. */
	text->width = (state & 7) * (state >> 3 & 1);
	PIN(size);
	if (size > TEXT_SIZE)
		size = TEXT_SIZE;
	PIN(size);
	text->size = size;
	read_user(text->data, size, string);
}

/* Whether the running function is one of threading.py's that use a plain Lock as a signal. */
INLINE int in_threading_wait(struct here *here)
{
	struct layout *layout = &here->target->layout;
	u64 code = user64(top_frame(layout, own_tstate(here)) + layout->frame_code) & ~3ULL;
	u64 name = ascii_word(layout, user64(code + layout->code_name));
	u64 file, end;

	if (name << 24 != WORD("wait\0\0\0\0") << 24 && name != WORD("_set_tst") && name != WORD("_wait_fo"))
		return 0;
	file = user64(code + layout->code_file);
	end = file + user64(file + layout->str_length);
	return ascii_word(layout, end - 12) == WORD("threadin");
}

/* The `_name` of the Thread whose _bootstrap is `frame`, or 0. */
INLINE u64 thread_name(struct layout *layout, u64 frame, u64 code)
{
	u64 self, type, dict, keys, values, entry, stride;

	if (ascii_word(layout, user64(code + layout->code_name)) != WORD("_bootstr"))
		return 0;
	self = user64(frame + layout->frame_locals) & ~3ULL;
	type = user64(self + layout->object_type);
	if (layout->type_dict_offset >= 0)
		dict = user64(self + user64(type + layout->type_dict_offset));
	else
		dict = user64(self - layout->object_dict_before);
	if (dict && !(dict & 1)) {
		keys = user64(dict + layout->dict_keys);
		values = user64(dict + layout->dict_values);
	} else {
		keys = user64(type + layout->type_cached_keys);
		if (layout->object_inline_values >= 0)
			values = self + layout->object_inline_values;
		else if (layout->object_values_before >= 0)
			values = user64(self - layout->object_values_before);
		else
			values = dict + 1;
	}
	/* `entry` points to a key, and its value follows it. To 3.10, a hash comes first. */
	if (layout->keys_size >= 0) {
		entry = keys + layout->keys_indices + user64(keys + layout->keys_size) + 8;
		stride = 24;
	} else {
		entry = keys + layout->keys_indices + (1ULL << user8(keys + layout->keys_log2_index_bytes));
		stride = 16;
	}
#pragma nounroll
	for (u64 i = 0; i < MAX_ATTRIBUTES; i++, entry += stride)
		if (ascii_word(layout, user64(entry)) << 16 == WORD("_name\0\0\0") << 16)
			return user64(values ? values + layout->values_items + 8 * i : entry + 8);
	return 0;
}
