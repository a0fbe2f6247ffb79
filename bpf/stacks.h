/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Stacks are paid for once. An event carries a site: a hash of where the thread is. Only when a site
 * is new do we copy the registers and the stack and walk the Python frames. Names go out with them,
 * since the process may be dead by the time the recorder reads the ring.
 */
#pragma once

#define NEAR_FRAMES 2
#define SHALLOW_FRAMES 3
#define DEEP_FRAMES 12
#define FRAME_POINTERS 4
#define VARIANTS 4
#define FEW_PAGES 2

INLINE void mark_seen(u64 key)
{
	struct seen once = { 1, 0 };

	put_seen(&key, &once);
}

INLINE u64 hash_python(struct target *target, struct step *step, u64 tstate, u64 hash)
{
	struct layout *layout = &target->layout;
	u64 frame = top_frame(layout, tstate);

#pragma nounroll
	for (int i = 0; i < DEEP_FRAMES && load_frame(target, step, frame); i++) {
		hash = mix_frame(layout, step, hash);
		if (i < NEAR_FRAMES)
			step->hash = mix_frame(layout, step, step->hash);
		if (i == SHALLOW_FRAMES - 1 && !(step->todo & TODO_DEEP))
			break;
		frame = frame_field(step, layout->frame_previous);
	}
	return hash;
}

/*
 * Unoptimized C++ reaches a lock through wrappers, so the return address is the same for every caller.
 * Such code has frame pointers. Optimized code keeps anything in that register: trust only a chain.
 */
INLINE u64 hash_callers(struct step *step, u64 hash)
{
	u64 low = step->sp, bp = step->bp, link[2];

#pragma nounroll
	for (int i = 0; i < FRAME_POINTERS && bp - low < PAGE; i++) {
		if (read_user(link, sizeof(link), bp) || link[0] - bp - 1 >= PAGE || link[1] - bp < (1 << 24))
			break;
		hash = mix(hash, link[1]);
		low = bp;
		bp = link[0];
	}
	return hash;
}

INLINE u64 site_of(struct here *here, struct step *step)
{
	struct thread *thread = here->thread;
	/* glibc puts a thread's pointer at the top of its stack, so this depth is the same in each thread. */
	u64 hash = mix(mix(thread->image, thread->pointer - step->sp), step->ip ^ (u64)step->type << 56);

	hash = mix(hash, thread->site_hash ^ step->text);
	if (step->request.kind != KIND_GIL)
		hash = hash_callers(step, hash);
	step->hash = 0;
	step->tstate = own_tstate(here);
	step->ns_tid = thread->ns_tid;
	/* With no Python position to tell callers apart, let the lock do it, but only so far. */
	if (!step->tstate)
		hash = mix(hash, mix(0, step->request.lock << 16) >> 58);
	return hash_python(here->target, step, step->tstate, hash) | 1;
}

/*
 * Whether a new site is worth its stack. Imports take the same few locks at tens of thousands of depths.
 * So after a few stacks of one thread taking one lock at one instruction, on one Python line and with
 * the same locks held, the last of them stands for the rest.
 */
INLINE int is_news(struct here *here, struct step *step)
{
	struct hold *request = &step->request;
	struct seen *seen, first = { 1, 0, request->site };
	u64 key = mix(mix(step->hash, step->ip), here->thread->site_hash ^ here->thread->tid);

	if (step->type != TYPE_ACQUIRE || request->kind == KIND_WORLD)
		return 1;
	/* A Python lock is told by its line. A native one may share its line with any other. */
	if (request->kind < KIND_PY_LOCK || request->kind > KIND_PY_THREAD)
		key = mix(key, request->lock << 16);
	seen = find_seen(&key);
	if (!seen) {
		put_seen(&key, &first);
		return 1;
	}
	key = seen->site;
	if (seen->count >= VARIANTS && find_seen(&key)) {
		request->site = key;
		return 0;
	}
	seen->count++;
	seen->site = request->site;
	return 1;
}

/* Negative if the ring is full, and 0 if the memory can't be read. `room` must be a constant. */
INLINE int send_blob(u32 what, u64 key, s64 time, u64 address, u64 size, u64 room)
{
	struct blob *blob = reserve_capture(sizeof(*blob) + room);
	u64 read;

	if (!blob)
		return -1;
	blob->what = what;
	blob->key = key;
	blob->time = time;
	PIN(size);
	if (size > room)
		size = room;
	PIN(size);
	blob->size = size;
	/* A branch here triples what Linux 6.1's verifier walks, since this runs in loops. */
	read = 1 - sign_of(read_user(blob + 1, size, address));
	blob->size *= read;
	submit(blob, NO_WAKEUP);
	return read;
}

/* The address alone won't do: a module's code is freed after its import, and the next takes its place. */
INLINE u64 code_key(struct here *here, u64 code)
{
	struct layout *layout = &here->target->layout;
	u64 key = mix(here->thread->image, code), field;

	key = mix(key, user64(code + layout->code_qualname));
	key = mix(key, user32(code + layout->code_first_line));
	field = user64(code + layout->code_line_table);
	key = mix(key, field ^ user64(field + layout->var_size) << 48);
	field = user64(code + layout->code_file);
	return mix(key, field ^ user64(field + layout->str_length + 8) /* its hash */) | 1;
}

/* False if the ring is full. */
INLINE int send_code(struct layout *layout, struct new_code *code)
{
	u64 table = user64(code->address + layout->code_line_table), size = user64(table + layout->var_size);
	struct code *names;

	table += layout->bytes_data;
	if ((size <= SMALL_TABLE ? send_blob(WHAT_TABLE, code->key, 0, table, size, SMALL_TABLE) :
				   send_blob(WHAT_TABLE, code->key, 0, table, size, LARGE_TABLE)) < 0)
		return 0;
	FORGET();
	names = reserve_capture(sizeof(*names));
	if (!names)
		return 0;
	names->what = WHAT_CODE;
	names->first_line = user32(code->address + layout->code_first_line);
	names->key = code->key;
	read_text(layout, &names->name, user64(code->address + layout->code_qualname));
	read_text(layout, &names->file, user64(code->address + layout->code_file));
	submit(names, NO_WAKEUP);
	return 1;
}

/* False if any had no room. */
INLINE int send_codes(struct layout *layout, struct step *step, struct capture *capture)
{
	step->arg = 1;
#pragma nounroll
	for (int i = 0; i < MAX_NEW_CODES; i++) {
		u64 index, key;

		FORGET();
		index = --capture->new_count;
		PIN(index);
		if (index >= MAX_NEW_CODES)
			break;
		if (send_code(layout, &capture->new_codes[index]))
			continue;
		key = capture->new_codes[index].key;
		delete_seen(&key);
		step->arg = 0;
	}
	FORGET();
	return step->arg;
}

/*
 * Plain acquires are most of the stacks, and most of them come again. As the ring fills, they get
 * shorter and then stop, which leaves room for what happens once: a crash, a fork, a wait that never ends.
 */
INLINE u64 pages_to_spare(struct step *step)
{
	u64 used = query_captures(0 /* BPF_RB_AVAIL_DATA */), quarter = query_captures(1 /* BPF_RB_RING_SIZE */) / 4;

	if (step->type != TYPE_ACQUIRE || step->request.kind == KIND_GIL || used < quarter)
		return MAX_PAGES;
	return used < 3 * quarter ? FEW_PAGES : 0;
}

/* Page by page, since one read fails whole where the stack ends. False if the ring is full. */
INLINE int send_stack(struct here *here, struct step *step)
{
	u64 address = step->sp;

	step->arg = pages_to_spare(step);
	JOIN();
	if (!step->arg)
		return 0;
#pragma nounroll
	for (int i = 0; i < MAX_PAGES; i++) {
		u64 size = PAGE - (address & (PAGE - 1));
		int sent = send_blob(WHAT_PAGE, step->request.site, here->now, address, size, PAGE);

		if (sent < 0)
			return 0;
		if (!sent || here->thread->pointer - address < size || !--step->arg)
			break;
		address += size;
		PIN(address);
	}
	return 1;
}

INLINE u64 present(s64 offset)
{
	return sign_of(~offset);
}

INLINE u64 bytecode_of(struct layout *layout, struct step *step, u64 code)
{
	if (layout->frame_tlbc < 0)
		return present(layout->code_bytecode) * (code + layout->code_bytecode);
	/* Free-threaded 3.14 gives threads their own copies, in a _PyCodeArray: a size, then pointers. */
	return user64(user64(code + layout->code_tlbc) + 8 + 8 * (u64)(u32)frame_field(step, layout->frame_tlbc));
}

/* Fills in the frames, and lists the code objects that the recorder has not had yet. */
INLINE void walk_frames(struct here *here, struct step *step, struct capture *capture)
{
	struct layout *layout = &here->target->layout;

	step->outer_frame = 0;
	step->hash = here->thread->image;
	capture->depth = capture->new_count = 0;
	capture->cut = top_frame(layout, step->tstate); /* the frame to come, so 0 at the end of a whole walk */
#pragma nounroll
	for (u64 i = 0; i < MAX_FRAMES; i++) {
		struct frame *frame = &capture->frames[i];
		u64 key, slot;

		FORGET();
		if (!load_frame(here->target, step, capture->cut))
			break;
		if (i < DEEP_FRAMES)
			step->hash = mix_frame(layout, step, step->hash);
		capture->depth = i + 1;
		frame->address = capture->cut;
		frame->code = 0;
		frame->entry = 1;
		capture->cut = frame_field(step, layout->frame_previous);
		if (present(layout->frame_owner) * (u8)frame_field(step, layout->frame_owner) >= FIRST_ENTRY_OWNER)
			continue;
		/* Before 3.11, every frame is an entry. */
		frame->entry = present(layout->frame_is_entry) * (u8)frame_field(step, layout->frame_is_entry) +
			       1 - present(layout->code_bytecode);
		step->outer_frame = frame->address;
		step->outer_code = frame_code(layout, step);
		frame->code = code_key(here, step->outer_code);
		FORGET();
		frame->instruction = frame_field(step, layout->frame_instruction) -
				     bytecode_of(layout, step, step->outer_code);
		FORGET();
		key = frame->code;
		if (find_seen(&key))
			continue;
		/* The names of any more than this go out with a later stack. */
		slot = capture->new_count;
		PIN(slot);
		if (slot >= MAX_NEW_CODES)
			continue;
		capture->new_codes[slot].address = step->outer_code;
		capture->new_codes[slot].key = frame->code;
		capture->new_count = slot + 1;
		mark_seen(frame->code);
	}
	FORGET();
}

INLINE void describe_step(struct layout *layout, struct step *step, struct capture *capture)
{
	u64 section = layout->tstate_section >= 0 && step->tstate ? user64(step->tstate + layout->tstate_section) : 0;

	for (int i = 0; i < MAX_SECTIONS; i++) {
		section &= ~3ULL;
		capture->sections[i] = section;
		section = section ? user64(section) : 0; /* _cs_prev */
	}
	capture->type = step->type;
	capture->kind = step->request.kind;
	capture->ns_tid = step->ns_tid;
	capture->futex_op = step->futex_op;
	capture->futex_value = step->futex_value;
	capture->text.width = 0;
	FORGET();
	if (step->type == TYPE_GIL_ENABLED) {
		read_text(layout, &capture->text, step->text);
	} else if (step->type == TYPE_THROW) {
		capture->text.width = 1;
		capture->text.size = read_user_string(capture->text.data, TEXT_SIZE, step->text) - 1;
	}
}

/* Sends the stack of step->tstate. A site is marked as seen only once the ring has all of it. */
INLINE void send_capture(struct here *here, struct step *step)
{
	struct layout *layout = &here->target->layout;
	struct capture *capture;
	u64 name;

	if (step->todo & TODO_NATIVE && !send_stack(here, step))
		goto full;
	JOIN();
	capture = reserve_capture(sizeof(*capture));
	if (!capture)
		goto full;
	walk_frames(here, step, capture);
	if (!send_codes(layout, step, capture)) {
		discard(capture, NO_WAKEUP);
		goto full;
	}
	FORGET();
	capture->what = WHAT_CAPTURE;
	capture->image = here->thread->image;
	capture->time = here->now;
	capture->sp = 0;
	if (step->todo & TODO_NATIVE) {
		capture->sp = step->sp;
		read_kernel(capture->registers, 8 * R_COUNT, user_registers(current_task_typed()));
	} else if (step->request.site) {
		/* Another thread's frames have moved on since we hashed them: name the site for what we got. */
		step->request.site = step->hash | 1;
	}
	capture->site = step->request.site;
	describe_step(layout, step, capture);
	capture->thread_name.width = 0;
	FORGET();
	name = step->outer_frame ? thread_name(layout, step->outer_frame, step->outer_code) : 0;
	if (name)
		read_text(layout, &capture->thread_name, name);
	submit(capture, NO_WAKEUP);
	mark_seen(step->request.site);
	return;
full:
	lose(here->settings, CAUSE_STACK, here->now);
}
