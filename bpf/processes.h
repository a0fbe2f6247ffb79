/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Following processes through fork, exec, mmap and exit, without holding them. */
#pragma once

/* The recorder numbers the images that it starts with from 1. */
INLINE u32 new_image(s64 now, u32 pid)
{
	return mix(now, pid) | 1U << 31;
}

INLINE void note_about(struct here *here, u32 what, u32 image, u64 task, u32 arg, u64 wakeup)
{
	struct note *note = start_note(here, what, image, task);

	if (!note)
		return;
	note->arg = arg;
	submit(note, wakeup);
}

INLINE int handle_fork(u64 parent, u64 child)
{
	struct here here;
	struct process *process;
	struct target *target;
	u32 pid, image, vfork;

	if (!enter_thread(&here))
		return 0;
	here.now = now_ns();
	pid = visible_pid(here.settings, child);
	if (pid == here.thread->pid) {
		if (!enter_target(&here))
			return 0;
		note_about(&here, WHAT_THREAD, here.thread->image, child, 0, NO_WAKEUP);
		emit_for(&here, visible_id(here.settings, child), TYPE_THREAD_START, KIND_NONE, 0, 0, 0, 0);
		return 0;
	}
	put_process(&pid, &here.settings->blank_process);
	process = find_process(&pid);
	if (!process) {
		lose(here.settings, CAUSE_MAP, here.now);
		return 0;
	}
	image = process->image = new_image(here.now, pid);
	vfork = kernel64(parent + here.settings->task_mm) == kernel64(child + here.settings->task_mm);
	if (!enter_target(&here)) {
		note_about(&here, vfork ? WHAT_VFORK : WHAT_FORK, image, child, here.thread->image, WAKEUP);
		return 0;
	}
	/* The child's waits are seen from its first instruction. Its uprobes are the recorder's to set. */
	if (!vfork) {
		put_target(&image, here.target);
		target = find_target(&image);
		if (target) {
			target->level = LEVEL_WAITS;
			target->attachment = target->window = 0;
		} else {
			lose(here.settings, CAUSE_MAP, here.now);
		}
	}
	note_about(&here, vfork ? WHAT_VFORK : WHAT_FORK, image, child, here.thread->image, WAKEUP);
	enter_window(&here);
	locate_step(plan_mark(&here, TYPE_FORK, image, vfork ? FLAG_VFORK : 0),
		    user_registers(current_task_typed()));
	finish(&here, 0);
	return 0;
}

INLINE int handle_exec(u64 task)
{
	struct here here;
	struct process *process;
	u32 pid, old;

	here.settings = get_settings();
	if (!here.settings)
		return 0;
	pid = current_pid(here.settings);
	process = find_process(&pid);
	if (!process)
		return 0;
	here.now = now_ns();
	old = process->image;
	process->image = new_image(here.now, pid);
	delete_target(&old);
	delete_thread(&pid);
	note_about(&here, WHAT_EXEC, process->image, task, old, WAKEUP);
	return 0;
}

/* Whether the thread ends by its own exit call, and not with its process or by another's exec. */
INLINE int exits_alone(void)
{
	return kernel32(user_registers(current_task_typed()) + 8 * R_NUMBER) == SYS_EXIT;
}

INLINE int handle_exit(u64 task)
{
	struct here here;
	u64 signal;
	u32 pid, tid, image, status, others;

	if (!enter_thread(&here))
		return 0;
	here.now = now_ns();
	pid = here.thread->pid;
	tid = here.thread->tid;
	image = here.thread->image;
	signal = kernel64(task + here.settings->task_signal);
	others = kernel32(signal + here.settings->signal_live);
	if (enter_target(&here)) {
		emit(&here, TYPE_THREAD_EXIT, KIND_NONE, 0, 0);
		note_about(&here, WHAT_THREAD_END, image, task, others && exits_alone(), NO_WAKEUP);
	}
	delete_thread(&tid);
	if (others)
		return 0;
	status = kernel32(signal + here.settings->signal_group_exit_code) ?: kernel32(task + here.settings->task_exit_code);
	note_about(&here, WHAT_EXIT, image, task, status, WAKEUP);
	/* Before the pid is free again, so that its next owner is not taken for ours. */
	delete_process(&pid);
	delete_target(&image);
	return 0;
}

/* The loader opens a library and then maps it, so the path serves even if the process is gone by then. */
INLINE void mapped(struct here *here, s64 address)
{
	struct thread *thread = here->thread;
	struct note *note;

	here->now = now_ns();
	note = address < 0 ? 0 : start_note(here, WHAT_MAPPING, thread->image, current_task());
	if (note) {
		note->address = address;
		note->length = thread->map_length;
		note->offset = thread->map_offset;
		read_user_string(note->path, sizeof(note->path), thread->opened);
		submit(note, WAKEUP);
	}
	thread->map_length = 0;
}

INLINE int handle_sys_exit(u64 registers, s64 result)
{
	u32 number = kernel32(registers + 8 * R_NUMBER), tid;
	struct here here;

	if (number != SYS_FUTEX && number != SYS_MMAP)
		return 0;
	here.settings = get_settings();
	if (!here.settings)
		return 0;
	tid = current_tid(here.settings);
	here.thread = find_thread(&tid);
	if (!here.thread)
		return 0;
	if (here.thread->futex_lock)
		futex_returned(&here, result);
	else if (here.thread->map_length)
		mapped(&here, result);
	return 0;
}

/* Run once by the recorder itself, which can't learn its namespace's level any other way. */
INLINE int handle_locate(void)
{
	struct settings *settings = get_settings();
	u64 pid;

	if (!settings)
		return 1;
	pid = kernel64(current_task() + settings->task_thread_pid);
	settings->ns_level = kernel32(pid + settings->pid_level);
	settings->ns = id_at(settings, pid, settings->ns_level).ns;
	return 0;
}

/* /proc gives a sleeping thread's sp and pc alone. Unwinding needs the other registers too. */
INLINE int handle_task(void ***context)
{
	struct settings *settings = get_settings();
	struct task_registers out = {};
	void *sequence = context[0][0], *task = context[1];

	if (!settings || !task)
		return 0;
	read_kernel(&out.tid, sizeof(out.tid), (u64)(context + 1)); /* the task as a number, to add offsets to */
	if (visible_pid(settings, out.tid) != settings->iterated_pid)
		return 0;
	out.tid = visible_id(settings, out.tid);
	read_kernel(out.registers, 8 * R_COUNT, user_registers(task));
	write_sequence(sequence, &out, sizeof(out));
	return 0;
}
