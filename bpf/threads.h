/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Who is running, whether we follow it, and how its events reach the recorder. */
#pragma once

/* What every handler works with. */
struct here {
	struct settings *settings;
	struct target *target;
	struct thread *thread;
	s64 now;
};

INLINE void lose(struct settings *settings, u32 cause, s64 now)
{
	u32 key = cause;
	struct loss *loss = find_loss(&key);

	if (!loss)
		return;
	if (loss->count == settings->acknowledged[cause])
		loss->first = now;
	loss->last = now;
	__sync_fetch_and_add(&loss->count, 1);
}

/* ---- Ids ---- */

struct id_in_namespace { /* struct upid */
	u32 id;
	u64 ns;
};

INLINE struct id_in_namespace id_at(struct settings *settings, u64 pid, u64 level)
{
	struct id_in_namespace entry;

	read_kernel(&entry, sizeof(entry), pid + settings->pid_numbers + level * sizeof(entry));
	return entry;
}

/* A task's id in the recorder's PID namespace, or 0 if it has none there. */
INLINE u32 visible_id(struct settings *settings, u64 task)
{
	u64 pid = kernel64(task + settings->task_thread_pid);
	struct id_in_namespace entry = id_at(settings, pid, settings->ns_level);

	if (kernel32(pid + settings->pid_level) < settings->ns_level || entry.ns != settings->ns)
		return 0;
	return entry.id;
}

INLINE u32 visible_pid(struct settings *settings, u64 task)
{
	return visible_id(settings, kernel64(task + settings->task_group_leader));
}

/* Its id in its own namespace, which is what glibc stores in locks. */
INLINE u32 native_id(struct settings *settings, u64 task)
{
	u64 pid = kernel64(task + settings->task_thread_pid);

	return id_at(settings, pid, kernel32(pid + settings->pid_level)).id;
}

INLINE u32 current_tid(struct settings *settings)
{
	return settings->ns_level ? visible_id(settings, current_task()) : (u32)current_ids();
}

INLINE u32 current_pid(struct settings *settings)
{
	return settings->ns_level ? visible_pid(settings, current_task()) : current_ids() >> 32;
}

INLINE struct settings *get_settings(void)
{
	u32 zero = 0;

	return find_settings(&zero);
}

INLINE struct thread *meet_thread(struct settings *settings, u32 tid)
{
	u32 pid = current_pid(settings);
	struct process *process = find_process(&pid);
	struct thread *thread;

	if (!process)
		return 0;
	put_thread(&tid, &settings->blank);
	thread = find_thread(&tid);
	if (!thread) {
		lose(settings, CAUSE_MAP, now_ns());
		return 0;
	}
	thread->pid = pid;
	thread->tid = tid;
	thread->ns_tid = native_id(settings, current_task());
	thread->image = process->image;
	return thread;
}

/* False for a thread that we don't follow. */
INLINE int enter_thread(struct here *here)
{
	u32 tid;

	here->settings = get_settings();
	if (!here->settings)
		return 0;
	tid = current_tid(here->settings);
	here->thread = find_thread(&tid);
	if (!here->thread)
		here->thread = meet_thread(here->settings, tid);
	return here->thread != 0;
}

/* False for a thread whose process runs no interpreter that we know of. */
INLINE int enter_target(struct here *here)
{
	struct thread *thread = here->thread;

	here->target = find_target(&thread->image);
	if (!here->target)
		return 0;
	if (!thread->pointer)
		thread->pointer = kernel64(current_task() + here->settings->task_thread_pointer);
	return 1;
}

/* ---- Output ---- */

INLINE void emit_for(struct here *here, u32 tid, u32 type, u32 kind, u64 lock, u64 site, u32 arg, u32 flags)
{
	struct event *event = reserve_event();

	if (!event) {
		lose(here->settings, CAUSE_RING, here->now);
		return;
	}
	event->time = here->now;
	event->lock = lock;
	event->site = site;
	event->tid = tid;
	event->image = here->thread->image;
	event->arg = arg;
	event->flags = flags;
	event->type = type;
	event->kind = kind;
	submit(event, NO_WAKEUP);
}

/* FLAG_HOLDS_GIL or 0. */
INLINE u32 gil_flag(struct thread *thread)
{
	return sign_of(-thread->order.gil.lock);
}

INLINE void emit(struct here *here, u32 type, u32 kind, u64 lock, u32 flags)
{
	emit_for(here, here->thread->tid, type, kind, lock, 0, 0, flags | gil_flag(here->thread));
}

/* A note on `task`, for the caller to complete and submit. */
INLINE struct note *start_note(struct here *here, u32 what, u32 image, u64 task)
{
	struct note *note = reserve_note();

	if (!note) {
		lose(here->settings, CAUSE_RING, here->now);
		return 0;
	}
	note->what = what;
	note->image = image;
	note->time = here->now;
	note->pid = visible_pid(here->settings, task);
	note->tid = visible_id(here->settings, task);
	note->ns_tid = native_id(here->settings, task);
	current_name(note->name, sizeof(note->name));
	return note;
}

/* ---- Steps: what a handler asks finish() to do ---- */

enum todo {
	TODO_SITE = 1, /* work out the site, and capture the stack if it is new */
	TODO_DEEP = 2, /* with more Python frames in the site's key, on paths that are slow anyway */
	TODO_ORDER = 4,
	TODO_EMIT = 8,
	TODO_HOLD = 16,
	TODO_WANT = 32, /* remember the request, for its futex waits and its result */
	TODO_SAMPLE = 64, /* sample the GIL's holder */
	TODO_CAPTURE = 128,
	TODO_NATIVE = 256,
	TODO_NAME = 512, /* nothing but the thread's name, if that is due */
};

INLINE struct step *plan(struct here *here, u32 type, u32 kind, u64 lock, u32 flags, u32 todo)
{
	struct step *step = &here->thread->step;

	step->request.since = here->now;
	step->request.lock = lock;
	step->request.site = 0;
	step->request.birth = 0;
	step->request.flags = flags | gil_flag(here->thread);
	step->request.kind = kind;
	step->request.recursive = 0;
	step->text = 0;
	step->arg = 0;
	step->type = type;
	step->todo = todo;
	return step;
}

/* A rare event that comes with its stack. */
INLINE struct step *plan_mark(struct here *here, u32 type, u32 arg, u32 flags)
{
	struct step *step = plan(here, type, KIND_NONE, 0, flags, TODO_SITE | TODO_DEEP | TODO_EMIT);

	step->arg = arg;
	return step;
}
