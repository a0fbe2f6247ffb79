/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Finds out which thread is running, whether we follow it, and what its ids are in each PID namespace. */
#pragma once

#include "events.h"
#include "gilscope.h"
#include "helpers.h"
#include "maps.h"
#include "memory.h"

#define TASK_IS_EXITING 4 /* the kernel's PF_EXITING */
#define TASK_IS_IO_WORKER 0x10 /* PF_IO_WORKER: a thread that io_uring runs in the kernel, and not the job's own */

/* The kernel's struct upid: a task's id in one PID namespace. */
struct id_in_namespace {
	u32 id;
	u64 ns;
};

/* Returns the id that the kernel's struct pid at `pid` has at one level of nested namespaces. */
static __always_inline struct id_in_namespace id_at_level(struct settings *settings, u64 pid, u64 level)
{
	struct id_in_namespace entry;

	bpf_probe_read_kernel(&entry, sizeof(entry), pid + settings->pid_numbers + level * sizeof(entry));
	return entry;
}

/* Returns a task's id in the recorder's PID namespace, or 0 if it has none there. */
static __always_inline u32 visible_id(struct settings *settings, u64 task)
{
	u64 pid = read_kernel_u64(task + settings->task_thread_pid);
	struct id_in_namespace entry = id_at_level(settings, pid, settings->ns_level);

	if (read_kernel_u32(pid + settings->pid_level) < settings->ns_level || entry.ns != settings->ns)
		return 0;
	return entry.id;
}

/* Returns the id of a task's process in the recorder's PID namespace, or 0 if it has none there. */
static __always_inline u32 visible_pid(struct settings *settings, u64 task)
{
	return visible_id(settings, read_kernel_u64(task + settings->task_group_leader));
}

/* Returns a task's id in its own namespace, which is the id that glibc stores in locks. */
static __always_inline u32 native_id(struct settings *settings, u64 task)
{
	u64 pid = read_kernel_u64(task + settings->task_thread_pid);

	return id_at_level(settings, pid, read_kernel_u32(pid + settings->pid_level)).id;
}

/* Returns any task's id in the recorder's PID namespace. */
static __always_inline u32 task_tid(struct settings *settings, u64 task)
{
	return settings->ns_level ? visible_id(settings, task) : read_kernel_u32(task + settings->task_tid);
}

/* Returns the current thread's id in the recorder's PID namespace. */
static __always_inline u32 current_tid(struct settings *settings)
{
	return settings->ns_level ? visible_id(settings, bpf_get_current_task()) : (u32)bpf_get_current_pid_tgid();
}

/* Returns the time on the recorder's monotonic clock. */
static __always_inline s64 clock_now(struct settings *settings)
{
	return bpf_ktime_get_ns() + settings->clock_offset;
}

/* Returns the current process's id in the recorder's PID namespace. */
static __always_inline u32 current_pid(struct settings *settings)
{
	return settings->ns_level ? visible_pid(settings, bpf_get_current_task()) : bpf_get_current_pid_tgid() >> 32;
}

/*
 * Adds the current thread to the `threads` map. Returns 0 if we don't follow its process, if the map is full, or
 * if the task has any of the `excluded` flags.
 */
static __always_inline struct thread *add_thread(struct settings *settings, u32 tid, const u32 excluded)
{
	u32 pid = current_pid(settings);
	struct process *process = lookup_process(&pid);
	struct thread *thread;

	if (!process || (excluded && read_kernel_u32(bpf_get_current_task() + settings->task_flags) & excluded))
		return 0;
	update_thread(&tid, &settings->blank);
	thread = lookup_thread(&tid);
	if (!thread) {
		count_loss(settings, CAUSE_MAP, clock_now(settings));
		return 0;
	}
	thread->pid = pid;
	thread->tid = tid;
	thread->ns_tid = native_id(settings, bpf_get_current_task());
	thread->image = process->image;
	return thread;
}

/* Sets hit->settings and hit->thread. Returns false for a thread that we don't follow. */
static __always_inline int load_thread(struct hit *hit)
{
	u32 tid;

	hit->settings = get_settings();
	if (!hit->settings)
		return 0;
	tid = current_tid(hit->settings);
	hit->thread = lookup_thread(&tid);
	if (!hit->thread)
		hit->thread = add_thread(hit->settings, tid, 0);
	return hit->thread != 0;
}

/* Sets hit->thread, given hit->settings. A thread runs on for a while after its exit, and must not come back. */
static __always_inline int load_living_thread(struct hit *hit)
{
	u32 tid = current_tid(hit->settings);

	if (!tid)
		return 0;
	hit->thread = lookup_thread(&tid);
	if (!hit->thread)
		hit->thread = add_thread(hit->settings, tid, TASK_IS_EXITING);
	return hit->thread != 0;
}

static __always_inline int is_io_worker(struct settings *settings, u64 task)
{
	return read_kernel_u32(task + settings->task_flags) & TASK_IS_IO_WORKER;
}

/* Sets hit->target. Returns false if the process runs no interpreter that we know of, or the thread never can. */
static __always_inline int load_target(struct hit *hit)
{
	struct thread *thread = hit->thread;

	hit->target = lookup_target(&thread->image);
	if (!hit->target)
		return 0;
	if (thread->pointer)
		return 1;
	if (is_io_worker(hit->settings, bpf_get_current_task()))
		return 0;
	thread->pointer = read_kernel_u64(bpf_get_current_task() + hit->settings->task_thread_pointer);
	return 1;
}
