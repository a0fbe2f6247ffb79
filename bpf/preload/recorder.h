/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Lets the recorder read an image, and waits for it while it describes a new build of Python. */
#pragma once

#include "state.h"
#include "system.h"

#define SET_PTRACER 0x59616d61
#define DESCRIPTION_PAUSE_NS 2000000
#define DESCRIPTION_PAUSES 15000 /* 30 s in all. tracer/sources/start_hold_helper.py repeats this. */

/*
 * With kernel.yama.ptrace_scope at 1, the recorder may read only its descendants, and an orphan is none.
 * A fork doesn't inherit this leave. Without Yama, the call fails.
 */
static void let_recorder_read(void)
{
	system_call(SYS_prctl, SET_PTRACER, process.recorder_pid);
}

/* Returns whether the recorder could answer: it has not been stopped, and has not ended. */
static int is_recorder_awake(void)
{
	char path[32], *start = path + sizeof(path) - sizeof("/stat"), stat[128], *name_end;

	memcpy(start, "/stat", sizeof("/stat"));
	for (u32 pid = process.recorder_pid; pid; pid /= 10)
		*--start = '0' + pid % 10;
	start -= strlen("/proc/");
	memcpy(start, "/proc/", strlen("/proc/"));
	read_file(start, stat, sizeof(stat));
	name_end = strrchr(stat, ')');
	return !process.shared->stopped && name_end && name_end[1] && strchr("RSD", name_end[2]);
}

/* Returns whether the recorder has described this build, or has declined to, or has no room to do either. */
static int has_recorder_answered(void)
{
	u32 count = load_acquire(process.shared->interpreter_count);

	for (u32 i = 0; i < count && i < MAX_INTERPRETERS; i++)
		if (process.shared->interpreters[i].fingerprint == process.fingerprint)
			return 1;
	return count >= MAX_INTERPRETERS;
}

/* Keeps the first process of each build from running unwatched. Only the library's constructor may wait. */
static void wait_for_description(void)
{
	struct timespec pause = { 0, DESCRIPTION_PAUSE_NS };

	for (int i = 0; i < DESCRIPTION_PAUSES && !has_recorder_answered() && is_recorder_awake(); i++)
		system_call(SYS_nanosleep, &pause, 0);
}
