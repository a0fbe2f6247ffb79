/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* What interrupts a thread: fatal signals, and our timer. */
#pragma once

#define STARVED_FOR 12000000
#define CRASH_SIGNALS (1 << 4 | 1 << 5 | 1 << 6 | 1 << 7 | 1 << 8 | 1 << 11 | 1U << 31) /* ILL to FPE, SEGV, SYS */

INLINE int handle_signal(u64 number, u64 action)
{
	struct here here;
	u64 handler;

	if (number > 31 || !(CRASH_SIGNALS >> number & 1) || !enter_thread(&here) || !enter_target(&here))
		return 0;
	handler = kernel64(action);
	if (handler == 1) /* SIG_IGN */
		return 0;
	enter_window(&here);
	finalizing(&here);
	locate_step(plan_mark(&here, TYPE_SIGNAL, number, handler ? 0 : FLAG_FATAL), user_registers(current_task_typed()));
	finish(&here, 0);
	return 0;
}

#define SIGNAL_WAS_IGNORED 1 /* TRACE_SIGNAL_IGNORED */

/* Notes that a process was sent a signal, so that the recorder doesn't pass the same one on to it. */
INLINE int handle_signal_sent(u64 number, u64 task, u32 result)
{
	struct settings *settings = get_settings();
	struct process *process;
	u32 pid;

	if (!settings || number >= LOW_SIGNALS || result == SIGNAL_WAS_IGNORED)
		return 0;
	pid = visible_pid(settings, task);
	process = find_process(&pid);
	if (process)
		process->signalled[number] = now_ns();
	return 0;
}

/* Waiters can't see the holder's native frames, so a timer takes those while the GIL is hogged. */
INLINE int handle_timer(void)
{
	struct here here;
	struct step *step;
	struct gil_state gil;

	if (!enter_thread(&here) || !enter_target(&here))
		return 0;
	here.now = now_ns();
	if (here.now - here.target->starved > STARVED_FOR)
		return 0;
	gil = read_gil(&here, here.target->starved_gil);
	if (gil.locked != 1 || native_id_of(here.target, gil.last_holder) != here.thread->ns_tid)
		return 0;
	step = &here.thread->sample;
	locate_step(step, user_registers(current_task_typed()));
	step->type = TYPE_SAMPLE;
	step->todo = TODO_DEEP | TODO_NATIVE;
	step->tstate = gil.last_holder;
	step->ns_tid = here.thread->ns_tid;
	step->request.site =
		hash_python(here.target, step, step->tstate, mix(mix(here.thread->image, step->sp), step->ip >> 8)) | 1;
	FORGET();
	if (!find_seen(&step->request.site))
		send_capture(&here, step);
	emit_for(&here, here.thread->tid, TYPE_SAMPLE, KIND_GIL, here.target->starved_gil, step->request.site,
		 step->ns_tid, FLAG_HOLDS_GIL);
	return 0;
}
