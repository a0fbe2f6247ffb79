/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Wraps the rest of libc that matters here: bare futexes, labels, seccomp, and memory's limits and unmapping. */
#pragma once

#include "crashes.h"
#include "hits.h"
#include "modules.h"
#include "real.h"

#define SECCOMP_CALL_FILTER 1 /* the first argument of seccomp. 0 is the strict mode. */

/* Reads the six arguments that a system call may have. */
#define READ_ARGUMENTS(last) \
	long a[6]; \
	va_list list; \
\
	va_start(list, last); \
	for (int i = 0; i < 6; i++) \
		a[i] = va_arg(list, long); \
	va_end(list)

/* Stops for good before the job restricts its system calls, since one of ours could then kill it. */
static NOT_INLINED void stop_for_seccomp(void)
{
	struct own_thread *me = enter(CALL_OF(0), 0);

	if (me) {
		send_note(&me->hit, WHAT_UNWATCHED, 0, 0, 0, 0);
		leave(me);
	}
	if (unforked && system_call(SYS_getpid) == process.pid) {
		catch_crashes(0);
		drop_spares();
		unforked->status = STATUS_STOPPED;
		is_sandboxed = 1;
	}
}

/* Rust, absl and libstdc++ sleep through this. */
EXPORTED long syscall(long number, ...)
{
	READ_ARGUMENTS(number);

	if (unforked && number == SYS_futex && is_futex_wait(a[1])) {
		struct call *call = CALL_OF(real.syscall);
		long result;

		begin_wait(call, (void *)a[0], a[1], a[2], a[3] != 0);
		result = real.syscall(number, a[0], a[1], a[2], a[3], a[4], a[5]);
		finish_wait(call, result && errno == ETIMEDOUT);
		return result;
	}
	if (number == SYS_gettid && is_within(process.python_code, (u64)__builtin_return_address(0), 1))
		observe(CALL_OF(real.syscall), OP_NATIVE_ID, 0, 0, 0);
	if (number == SYS_seccomp && ((u32)a[0] == SECCOMP_CALL_FILTER ? a[2] != 0 : !(u32)a[0] && !(u32)a[1]))
		stop_for_seccomp();
	if (!real.syscall) /* An allocator may call this while it starts, and dlsym may allocate. */
		return with_errno(system_call(number, a[0], a[1], a[2], a[3], a[4], a[5]));
	return real.syscall(number, a[0], a[1], a[2], a[3], a[4], a[5]);
}

/* See ../labels.h. */
EXPORTED long a64l(const char *text)
{
	observe(CALL_OF(real.a64l), OP_MESSAGE, 0, text, 0);
	return REAL(a64l)(text);
}

EXPORTED int prctl(int option, ...)
{
	READ_ARGUMENTS(option);

	if (option == PR_SET_SECCOMP)
		stop_for_seccomp();
	return with_errno(system_call(SYS_prctl, option, a[0], a[1], a[2], a[3]));
}

/* Defines a wrapper for a function that sets limits. `new` is the parameter that has them. */
#define SET_LIMIT(name, parameters, ...) \
	EXPORTED int name parameters \
	{ \
		if (resource == RLIMIT_AS && new) \
			drop_spares(); \
		return REAL(name)(__VA_ARGS__); \
	}

SET_LIMIT(setrlimit, (enum __rlimit_resource resource, const struct rlimit *new), resource, new)
SET_LIMIT(setrlimit64, (enum __rlimit_resource resource, const struct rlimit64 *new), resource, new)
SET_LIMIT(prlimit, (pid_t pid, enum __rlimit_resource resource, const struct rlimit *new, struct rlimit *old),
	  pid, resource, new, old)
SET_LIMIT(prlimit64, (pid_t pid, enum __rlimit_resource resource, const struct rlimit64 *new, struct rlimit64 *old),
	  pid, resource, new, old)

EXPORTED int mlockall(int flags)
{
	process.has_locked_memory = 1;
	drop_spares();
	return REAL(mlockall)(flags);
}

EXPORTED int munmap(void *address, size_t size)
{
	int result = real.munmap ? real.munmap(address, size) : with_errno(system_call(SYS_munmap, address, size));

	__atomic_add_fetch(&process.unmappings, 1, __ATOMIC_RELEASE);
	return result;
}

EXPORTED int dlclose(void *handle)
{
	int result = REAL(dlclose)(handle);

	store_release(modules.last, 0);
	return result;
}
