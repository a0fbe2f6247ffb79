/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* The parts of glibc that the probes rely on. They are the same in every supported version. */
#pragma once

#include "types.h"

#if defined(GILSCOPE_x86_64)
#define MUTEX_BYTES 40
#elif defined(GILSCOPE_aarch64)
#define MUTEX_BYTES 48
#else
#error "gilscope knows x86_64 and aarch64"
#endif
#define COND_BYTES 48
#define RWLOCK_BYTES 56
#define SEM_BYTES 32

/* The first fields of a pthread_mutex_t. */
struct mutex_state {
	u32 word; /* the futex */
	u32 count; /* how many times the owner has locked a recursive mutex */
	u32 owner; /* the owner's native id, or 0 */
	u32 users;
	u32 kind;
};

#define MUTEX_OWNER_OFFSET 8
#define MUTEX_CONTENDED 2 /* the value of `word` while a thread waits */
enum { MUTEX_TYPE_MASK = 3, MUTEX_RECURSIVE = 1, MUTEX_ERRORCHECK = 2 }; /* in `kind` */

#define RWLOCK_WRITER_OFFSET 24 /* of the native id of the thread that has the write lock */
#define SEM_SHARED_OFFSET 8 /* of a field that is 0 unless the semaphore is shared between processes */
#define ONCE_IN_PROGRESS 1 /* a bit in a pthread_once_t */

/* Thread-local storage. */
#define INLINE_TSS_KEYS 32 /* The values of this many pthread keys lie inside struct pthread. */
#define TSS_ENTRY_BYTES 16
#define DTV_OFFSET 8 /* from the x86-64 thread pointer to the pointer to the thread's vector of TLS blocks */
#define DTV_ENTRY_BYTES 16

/* A bit for each of SIGILL, SIGTRAP, SIGABRT, SIGBUS, SIGFPE, SIGSEGV and SIGSYS. */
#define CRASH_SIGNALS (1 << 4 | 1 << 5 | 1 << 6 | 1 << 7 | 1 << 8 | 1 << 11 | 1U << 31)
#define LAST_CRASH_SIGNAL 31
#define is_crash_signal(number) ((number) <= LAST_CRASH_SIGNAL && CRASH_SIGNALS >> (number) & 1)
