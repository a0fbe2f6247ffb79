/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Makes system calls without libc. So they leave errno alone, are no cancellation points, and pass no other
 * preloaded library. Each returns a negative error number if it fails.
 */
#pragma once

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <link.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <spawn.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "../helpers.h"

#define MAX_ERRNO 4095
#define PAGE_BYTES 4096ULL /* No page is smaller. */

#define EXPORTED __attribute__((visibility("default")))
#define NOT_INLINED __attribute__((noinline))
#define THREAD_LOCAL __thread __attribute__((tls_model("initial-exec"))) /* Other models may allocate. */
#define unlikely(condition) __builtin_expect(!!(condition), 0)
#define load_acquire(place) __atomic_load_n(&(place), __ATOMIC_ACQUIRE)
#define store_release(place, value) __atomic_store_n(&(place), value, __ATOMIC_RELEASE)

#define system_call(...) system_call_padded(__VA_ARGS__, 0, 0, 0, 0, 0, 0)
#define system_call_padded(number, a, b, c, d, e, f, ...) \
	raw_system_call(number, (long)(a), (long)(b), (long)(c), (long)(d), (long)(e), (long)(f))

static __always_inline long raw_system_call(long number, long a, long b, long c, long d, long e, long f)
{
#if defined(GILSCOPE_x86_64)
	register long r10 asm("r10") = d, r8 asm("r8") = e, r9 asm("r9") = f;

	asm volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9) : "rcx", "r11", "memory");
	return number;
#else
	register long x8 asm("x8") = number, x0 asm("x0") = a, x1 asm("x1") = b, x2 asm("x2") = c;
	register long x3 asm("x3") = d, x4 asm("x4") = e, x5 asm("x5") = f;

	asm volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2), "r"(x3), "r"(x4), "r"(x5) : "memory");
	return x0;
#endif
}

/* Returns a system call's result as libc would. */
static long with_errno(long result)
{
	if (result >= 0 || result < -MAX_ERRNO)
		return result;
	errno = -result;
	return -1;
}

/* Returns new memory that is all zeros, or 0. With `at`, it replaces what is there. */
static void *map_zeros(void *at, u64 size)
{
	int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (at ? MAP_FIXED : 0);
	long address = system_call(SYS_mmap, at, size, PROT_READ | PROT_WRITE, flags, -1);

	return address < 0 ? 0 : (void *)address;
}

/* Reads a short file, ends it with a NUL, and returns its length. */
static long read_file(const char *path, void *out, u64 room)
{
	long fd = system_call(SYS_openat, AT_FDCWD, path, O_RDONLY | O_CLOEXEC);
	long length = fd < 0 ? 0 : system_call(SYS_read, fd, out, room - 1);

	if (fd >= 0)
		system_call(SYS_close, fd);
	length = length < 0 ? 0 : length;
	((char *)out)[length] = 0;
	return length;
}
