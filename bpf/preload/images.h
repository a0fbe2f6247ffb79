/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Starts to watch an image, after an exec or a fork, and says how processes end. */
#pragma once

#include "children.h"
#include "crashes.h"
#include "hits.h"
#include "modules.h"
#include "python.h"
#include "real.h"
#include "recorder.h"
#include "state.h"
#include "threads.h"

#define ADVICE_WIPE_ON_FORK 18

static THREAD_LOCAL s64 forked_at; /* when this thread last began to fork */

/* Returns the key of an image. The recorder works the same out from /proc: see tracer/sources/preload/members.py. */
static u32 image_of(u32 pid)
{
	return mix_hash(process.exec_hash, pid) | 1U << 31;
}

static u64 unforked_bytes(void)
{
	return sizeof(*unforked) + process.lock_buckets * sizeof(struct lock_bucket);
}

/* Returns a thread-local variable's distance from the thread pointer. The interpreter's are in static storage. */
static s64 thread_local_offset(struct own_thread *me, u64 index, s64 slot)
{
	return index ? tls_address(&me->hit, process.python_bias + index) - me->thread.pointer + slot : slot;
}

/* Takes over the recorder's description of this interpreter, and returns whether there is one yet. */
static int find_description(struct own_thread *me)
{
	u32 count = load_acquire(process.shared->interpreter_count);

	for (; process.interpreters_seen < count && process.interpreters_seen < MAX_INTERPRETERS; process.interpreters_seen++) {
		struct interpreter *described = &process.shared->interpreters[process.interpreters_seen];
		struct target target = described->target;

		if (described->fingerprint != process.fingerprint || !target.window) /* or it was declined */
			continue;
		target.runtime = process.target.runtime;
		target.true_address = process.target.true_address;
		target.text_start = process.python_code.start;
		target.text_end = process.python_code.start + process.python_code.size;
		target.tstate_slot = thread_local_offset(me, target.tls_index, target.tstate_slot);
		target.tls_index = 0;
		process.attached_slot = thread_local_offset(me, described->attached_index, described->attached_slot);
		process.target = target;
		hook_methods(described);
		return 1;
	}
	return 0;
}

/* Ends STATUS_CHANGING. `is_late` says that the image has run unwatched until now. */
static void start_watching(struct own_thread *me, int is_late)
{
	static int has_started; /* A fork inherits this, and an exec doesn't. */
	struct note *note;

	if (!is_late)
		let_recorder_read();
	if (!has_started)
		wait_for_description();
	has_started = 1;
	if (!process.target.window && !find_description(me)) {
		store_release(unforked->status, STATUS_UNDESCRIBED);
		return;
	}
	note = begin_note(WHAT_WATCHED, is_late);
	if (note) {
		note->address = (u64)unforked->locks;
		note->offset = (u64)&process.target;
	}
	end_note();
	store_release(unforked->status, STATUS_WATCHING);
}

static void send_fork(u32 pid, u32 parent_image)
{
	struct note *note = begin_note(WHAT_FORK, parent_image);

	if (note) {
		note->pid = note->tid = note->ns_tid = pid;
		note->image = image_of(pid);
	}
	end_note();
}

/* Makes a forked child an image of its own. Its parent reports the fork too, in case the child is killed at once. */
static void begin_child(struct own_thread *me)
{
	struct span stack = me->stack;
	u32 parent_image = process.image;

	process.pid = system_call(SYS_getpid);
	process.image = image_of(process.pid);
	if (process.shared->stopped) {
		store_release(unforked->status, STATUS_STOPPED);
		return;
	}
	process.target.switch_interval = process.target.deletes_left = process.target.imbalances = 0;
	unpin_inherited_slabs();
	empty_seen();
	memset(me, 0, sizeof(*me));
	me->busy_at = 1;
	me->stack = stack;
	adopt_thread(me);
	me->hit.now = forked_at ?: me->hit.now;
	forked_at = 0;
	send_fork(process.pid, parent_image);
	announce_thread(me);
	start_watching(me, 0);
}

/* Forgets a hit that will never go on, with what it had written and the held set that it may have been changing. */
static void abandon_hit(struct own_thread *me)
{
	memset(me->writers, 0, sizeof(me->writers)); /* The recorder frees their chunks with the image. */
	me->held_back = 0;
	me->thread.window = 0;
	me->busy_at = 0;
}

/* Returns whether a signal handler has jumped out of the hit that made the thread busy. */
static int was_jumped_out_of(struct own_thread *me, u64 sp)
{
	return is_within(me->stack, sp, 1) && is_within(me->stack, me->busy_at, 1) && sp >= me->busy_at;
}

/* Does what has to be done before a call can be handled, and returns the thread, or 0 if it can't be. */
static NOT_INLINED struct own_thread *prepare_thread(u64 sp)
{
	u32 status = load_acquire(unforked->status);
	struct own_thread *me = self;
	int is_new = !me, may_start = status == STATUS_FORKED;

	if (status == STATUS_UNDESCRIBED)
		may_start = process.interpreters_seen < load_acquire(process.shared->interpreter_count);
	if (me == ENDED_THREAD || is_sandboxed || (!may_start && (status != STATUS_WATCHING || process.shared->stopped)))
		return 0;
	if (me && me->busy_at) {
		if (!was_jumped_out_of(me, sp))
			return 0;
		abandon_hit(me);
		count_loss(me->hit.settings, CAUSE_JUMP, clock_now());
	}
	if (is_new) {
		self = ENDED_THREAD; /* for a signal handler to find, and for good if there is no memory */
		if (!(me = map_zeros(0, sizeof(*me)))) {
			count_loss(&process.shared->settings, CAUSE_MAP, clock_now());
			return 0;
		}
	}
	begin_hit(me, 1);
	if (is_new)
		adopt_thread(me);
	if (is_new && status != STATUS_FORKED)
		announce_thread(me);
	me->hit.now = clock_now();
	if (may_start && __sync_bool_compare_and_swap(&unforked->status, status, STATUS_CHANGING)) {
		if (status == STATUS_FORKED)
			begin_child(me);
		else
			start_watching(me, 1);
	}
	me->busy_at = 0;
	return load_acquire(unforked->status) == STATUS_WATCHING ? me : 0;
}

/* ---- fork. These handlers are the first to be registered, so they run closest to the system call. ---- */

static void before_fork(void)
{
	if (unforked)
		forked_at = clock_now();
}

static void after_fork_in_child(void)
{
	if (!unforked || is_sandboxed)
		return;
	if (unforked->status != STATUS_FORKED && map_zeros(unforked, unforked_bytes())) /* as before Linux 4.14 */
		system_call(SYS_madvise, unforked, unforked_bytes(), ADVICE_WIPE_ON_FORK);
	prepare_thread(ENTRY_SP());
}

EXPORTED pid_t fork(void)
{
	struct own_thread *me;
	pid_t pid = REAL(fork)();

	if (pid > 0 && (me = enter(CALL_OF(real.fork), 0))) {
		me->hit.now = forked_at;
		send_fork(pid, process.image);
		begin_step(&me->hit);
		plan_rare_event(&me->hit, TYPE_FORK, image_of(pid), 0);
		trust_python(me);
		run_rare_step(me);
		leave(me);
	}
	forked_at = 0;
	return pid;
}

/* ---- exec. A program that isn't Python says nothing of itself, and may be gone before the recorder looks. ---- */

/* `path` is 0 once the exec has failed. */
static NOT_INLINED void announce_exec(const char *path)
{
	char copy[sizeof(((struct note *)0)->path)] = "", *name;
	struct own_thread *me;
	struct note *note;

	/* A child of vfork shares all this. */
	if (!unforked || is_sandboxed || system_call(SYS_getpid) != process.pid || !(me = enter(CALL_OF(0), 0)))
		return;
	if (path)
		bpf_probe_read_user_str(copy, sizeof(copy), (u64)path);
	name = strrchr(copy, '/');
	if ((note = begin_note(WHAT_EXECING, 0)))
		strncpy(note->name, name ? name + 1 : copy, sizeof(note->name) - 1);
	end_note();
	leave(me);
}

#define EXEC(name, ...) \
	int result; \
\
	announce_exec(path); \
	result = REAL(name)(path, __VA_ARGS__); \
	announce_exec(0); \
	return result

EXPORTED int execv(const char *path, char *const arguments[])
{
	char **environment = ENVIRONMENT_FOR(path, environ);

	if (environment != environ) {
		EXEC(execve, arguments, environment);
	}
	EXEC(execv, arguments);
}

EXPORTED int execve(const char *path, char *const arguments[], char *const environment[])
{
	EXEC(execve, arguments, ENVIRONMENT_FOR(path, environment));
}

/* ---- Exits. The recorder is not every process's parent, so it can't ask the kernel for their statuses. ---- */

static void observe_exit(int code, void *unused)
{
	struct own_thread *me = enter(CALL_OF(0), 0);

	if (!me)
		return;
	if (system_call(SYS_getpid) == process.pid) { /* A child of vfork shares all this. */
		store_release(unforked->status, STATUS_STOPPED);
		send_exit(process.pid, W_EXITCODE(code & 255, 0));
	}
	leave(me);
}

EXPORTED void _exit(int code)
{
	observe_exit(code, 0);
	REAL(_exit)(code);
	__builtin_unreachable();
}

static NOT_INLINED pid_t observe_reaping(pid_t pid, int *status)
{
	struct own_thread *me;

	if (pid > 0 && status && (WIFEXITED(*status) || WIFSIGNALED(*status)) && (me = enter(CALL_OF(0), 0))) {
		send_exit(pid, *status);
		leave(me);
	}
	return pid;
}

EXPORTED pid_t waitpid(pid_t pid, int *status, int options)
{
	return observe_reaping(REAL(waitpid)(pid, status, options), status);
}

EXPORTED pid_t wait4(pid_t pid, int *status, int options, struct rusage *usage)
{
	return observe_reaping(REAL(wait4)(pid, status, options, usage), status);
}
