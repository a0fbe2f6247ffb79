/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Wraps the C++ runtime: the guards of static variables, the freeing of objects and, on request, throws. */
#pragma once

#include "hits.h"
#include "libc.h"
#include "real.h"

/* The word of a guard, as libstdc++ uses it. */
enum { GUARD_DONE = 1, GUARD_PENDING = 1 << 8, GUARD_WAITING = 1 << 16 };

#define FUTEX_OP_WAKE 1
#define ALL_WAITERS 0x7FFFFFFF

extern __attribute__((weak)) char __libc_single_threaded;
__attribute__((weak)) void __libc_free(void *);

static struct guard_functions {
	int (*acquire)(u32 *);
	void (*release)(u32 *);
	void (*abort)(u32 *);
} guards;

static int acquire_guard(u32 *guard)
{
	for (;;) {
		u32 state = __sync_val_compare_and_swap(guard, 0, GUARD_PENDING);

		if (!state || state & GUARD_DONE)
			return !state;
		if (&__libc_single_threaded && __libc_single_threaded)
			abort(); /* The initializer has called itself, which libstdc++ ends the program for too. */
		if (state & GUARD_WAITING || __sync_bool_compare_and_swap(guard, state, state | GUARD_WAITING)) {
			int saved_errno = errno;

			syscall(SYS_futex, guard, FUTEX_OP_WAIT, state | GUARD_WAITING, 0);
			errno = saved_errno;
		}
	}
}

static void end_guard(u32 *guard, u32 state)
{
	if (__atomic_exchange_n(guard, state, __ATOMIC_ACQ_REL) & GUARD_WAITING)
		system_call(SYS_futex, guard, FUTEX_OP_WAKE, ALL_WAITERS);
}

static void release_guard(u32 *guard)
{
	end_guard(guard, GUARD_DONE);
}

static void abort_guard(u32 *guard)
{
	end_guard(guard, 0);
}

/*
 * Chooses who runs the guards. A runtime that an extension loads later can be found only with the loader's lock,
 * on which the caller could deadlock. So unless the program has one from its start, the functions above do.
 */
static NOT_INLINED struct guard_functions *find_guards(void)
{
	void *acquire = find_next("__cxa_guard_acquire");

	guards.release = acquire ? find_next("__cxa_guard_release") : (void *)release_guard;
	guards.abort = acquire ? find_next("__cxa_guard_abort") : (void *)abort_guard;
	store_release(guards.acquire, acquire ?: (void *)acquire_guard);
	return &guards;
}

#define GUARDS (load_acquire(guards.acquire) ? &guards : find_guards())

EXPORTED int __cxa_guard_acquire(u32 *guard)
{
	struct call *call = CALL_OF(GUARDS->acquire);

	if (!unforked)
		return guards.acquire(guard);
	observe(call, OP_GUARD_ACQUIRE, 0, guard, 0);
	return observe_result(call, guards.acquire(guard));
}

EXPORTED void __cxa_guard_release(u32 *guard)
{
	observe(CALL_OF(GUARDS->release), OP_GUARD_RELEASE, 0, guard, 0);
	guards.release(guard);
}

EXPORTED void __cxa_guard_abort(u32 *guard)
{
	observe(CALL_OF(GUARDS->abort), OP_GUARD_RELEASE, 0, guard, 0);
	guards.abort(guard);
}

/* operator delete ends with a jump to free. Only glibc's blocks say how large they are. */
EXPORTED void free(void *block)
{
	if (unlikely(process.target.deletes_left) && block && real.free == __libc_free &&
	    !is_within(process.python_code, (u64)__builtin_return_address(0), 1))
		observe(CALL_OF(real.free), OP_DELETE, 0, block, 0);
	if (real.free || !is_in_dlsym) /* What dlsym frees while it looks for free is left. */
		REAL(free)(block);
}

#ifdef GILSCOPE_THROWS
typedef void throw_function(void *, void *, void (*)(void *));

/* Returns the __cxa_throw that code at this address would have called. This takes the loader's lock. */
static throw_function *find_throw(void *caller)
{
	throw_function *found = find_next("__cxa_throw");
	Dl_info module;
	void *handle;

	if (!found && dladdr(caller, &module) && (handle = dlopen(module.dli_fname, RTLD_LAZY | RTLD_NOLOAD))) {
		found = dlsym(handle, "__cxa_throw");
		REAL(dlclose)(handle);
	}
	/* A library may count on the runtime of the one that loaded it. */
	if (!found && (handle = dlopen("libstdc++.so.6", RTLD_LAZY | RTLD_NOLOAD)))
		found = dlsym(handle, "__cxa_throw");
	return found;
}

EXPORTED void __cxa_throw(void *exception, void *type, void (*destroy)(void *))
{
	static THREAD_LOCAL void *last_caller;
	static THREAD_LOCAL throw_function *function;
	void *caller = __builtin_return_address(0);
	int saved_errno = errno;

	if (caller != last_caller || !load_acquire(modules.last))
		function = find_throw((u8 *)(last_caller = caller) - 1);
	errno = saved_errno;
	observe(CALL_OF(function), OP_THROW, 0, 0, (u64)type);
	function(exception, type, destroy);
}
#endif
