/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Works out for how long the GIL's holder had no CPU, so that a busy host doesn't pass for a GIL hog.
 *
 * A holder that never slept had no CPU for all the time in which it didn't run. For one that did sleep, only its
 * `schedstat` in /proc tells the two apart. That is too slow to read at each take. So a waiter reads it once the
 * GIL is stuck, and the holder reads it again as it lets go. The same is done for the owner of a mutex that the
 * holder waits for.
 */
#pragma once

#include "rings.h"
#include "state.h"

#include "../gil.h"

#define USAGE_PERIOD_NS 1000000 /* A take reads the thread's usage if the last reading is older than this. */
#define LONG_HOLD_NS 10000000

/* A thread's total wait for a CPU, as a waiter for the GIL once read it. */
struct baseline {
	u32 tid; /* 0 if there is none */
	u64 switch_number; /* of the GIL */
	s64 time;
	s64 delay_ns; /* negative if it could not be read */
	s64 late_ns; /* how much later than usual it was read, since that waiter had no CPU itself */
};

static struct {
	struct baseline holder;
	struct baseline blocker;
	u32 blocker_tid; /* the owner of the mutex that the holder waits for, or 0 */
} delays;

static struct usage read_usage(s64 now)
{
	struct timespec cpu;
	struct rusage counts;

	/* Reading the clock often makes the kernel preempt the thread. That belongs to the time which begins now. */
	system_call(SYS_getrusage, RUSAGE_THREAD, &counts);
	system_call(SYS_clock_gettime, CLOCK_THREAD_CPUTIME_ID, &cpu);
	return (struct usage){ now, cpu.tv_sec * 1000000000LL + cpu.tv_nsec, counts.ru_nivcsw, counts.ru_nvcsw };
}

/* Returns how long a thread has waited for a CPU, without any wait that is under way. It is -1 if that is unknown. */
static s64 read_delay(u32 tid)
{
	char path[48], *start = path + sizeof(path) - sizeof("/schedstat"), text[80], *digit;
	s64 delay_ns = 0;

	memcpy(start, "/schedstat", sizeof("/schedstat"));
	for (; tid; tid /= 10)
		*--start = '0' + tid % 10;
	start = memcpy(start - strlen("/proc/self/task/"), "/proc/self/task/", strlen("/proc/self/task/"));
	read_file(start, text, sizeof(text));
	if (text[0] == '0' || !(digit = strchr(text, ' '))) /* A kernel that doesn't count gives zeros. */
		return -1;
	while (*++digit >= '0')
		delay_ns = delay_ns * 10 + (*digit - '0');
	return delay_ns;
}

static void set_baseline(struct own_thread *me, struct baseline *baseline, u32 tid)
{
	if (tid && (baseline->tid != tid || baseline->switch_number != me->thread.switch_number))
		*baseline = (struct baseline){ tid, me->thread.switch_number, me->hit.now, read_delay(tid), me->late_ns };
}

/* Uses up a baseline, and returns the most that the thread can have waited for a CPU since `since`, or -1. */
static s64 delay_since(struct baseline *slot, u32 tid, s64 since)
{
	struct baseline baseline = *slot;
	s64 delay_ns;

	if (baseline.tid != tid)
		return -1;
	slot->tid = 0;
	if (baseline.time < since || baseline.delay_ns < 0 || (delay_ns = read_delay(tid)) < 0)
		return -1;
	return delay_ns - baseline.delay_ns + baseline.late_ns;
}

/* Runs as a thread is about to sleep. `owner` has the mutex that it waits for, if that is known. */
static __always_inline void note_wait(struct own_thread *me, u32 owner)
{
	struct thread *thread = &me->thread;

	if (thread->order.gil.lock) {
		me->blocked_since = me->hit.now;
		delays.blocker_tid = owner;
	} else if (!thread->polls) {
		me->late_ns = 0;
	} else if (thread->polls > 1 && inside_gil(&me->hit, thread->step.arguments[0])) {
		struct gil_state gil = read_gil(&me->hit, thread->last_gil);

		if (gil.locked == 1 && gil.switch_number == thread->switch_number) {
			set_baseline(me, &delays.holder, native_id_of(&process.target, gil.last_holder));
			set_baseline(me, &delays.blocker, delays.blocker_tid);
		}
	}
}

/* Runs when a thread that has the GIL has waited for a lock. */
static NOT_INLINED void end_blocked_wait(struct own_thread *me)
{
	s64 length = me->hit.now - me->blocked_since, delay_ns;
	u32 owner = delays.blocker_tid;

	delays.blocker_tid = 0;
	delay_ns = owner ? delay_since(&delays.blocker, owner, me->blocked_since) : -1;
	if (delay_ns >= MIN_READY_NS)
		emit_event_for(&me->hit, owner, TYPE_READY, KIND_NONE, 0, 0, (delay_ns < length ? delay_ns : length) / 1000, 0);
	me->blocked_ns += length;
	me->blocked_since = 0;
}

static NOT_INLINED void end_long_hold(struct own_thread *me)
{
	struct usage before = me->usage, after = me->usage = read_usage(me->hit.now);
	s64 since = me->thread.order.gil.since, off_cpu_ns = after.time - since - (after.cpu_ns - before.cpu_ns);
	s64 ready_ns = off_cpu_ns;

	if (after.sleeps > before.sleeps && off_cpu_ns >= MIN_READY_NS) {
		ready_ns = delay_since(&delays.holder, me->thread.ns_tid, since);
		if (ready_ns >= 0)
			ready_ns += me->held_up_ns;
		else /* The time that no wait accounts for is put down to preemption, if there was any. */
			ready_ns = after.preemptions == before.preemptions ? me->held_up_ns : off_cpu_ns - me->blocked_ns;
	}
	delays.holder.tid = 0;
	ready_ns = ready_ns < off_cpu_ns ? ready_ns : off_cpu_ns;
	if (before.time && ready_ns >= MIN_READY_NS)
		emit_ready(&me->hit, ready_ns, 0);
}
