/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * The kernel's helpers and each CPU's registers and system calls, spelled out here so that the probes
 * need no kernel header and read the same to both engines.
 */
#pragma once

#define INLINE static inline __attribute__((always_inline))
/* Makes the compiler forget what is in memory, so that paths join again and the verifier can prune. */
#define FORGET() asm volatile("" ::: "memory")
/*
 * Makes the verifier save its state here too, which it does only every few jumps; it then removes them.
 * Older verifiers can't join two paths once each has reserved a ring's record, so join before that.
 */
#define JOIN() asm volatile(JUMPS JUMPS JUMPS ::: "memory")
#define JUMPS "goto +0; goto +0; goto +0;"
/* Makes the compiler test and use the same register, which is how the verifier learns its bounds. */
#define PIN(value) asm volatile("" : "+r"(value))

#define HELPER(number, result, name, ...) static result (*const name)(__VA_ARGS__) = (void *)number
HELPER(5, s64, now_ns, void);
HELPER(14, u64, current_ids, void);
HELPER(16, long, current_name, void *, u32);
HELPER(35, u64, current_task, void);
HELPER(112, long, read_user, void *, u32, u64);
HELPER(113, long, read_kernel, void *, u32, u64);
HELPER(114, long, read_user_string, void *, u32, u64);
HELPER(127, long, write_sequence, void *, void *, u32);
HELPER(132, void, submit, void *, u64);
HELPER(133, void, discard, void *, u64);
HELPER(134, u64, ring_query, void *, u64);
HELPER(158, void *, current_task_typed, void);
HELPER(174, u64, attach_cookie, void *);
HELPER(175, u64, user_registers, void *);

#define NO_WAKEUP 1
#define WAKEUP 2

/* Indexes of words in struct pt_regs. A system call's probe copies the first R_WANTED to its small stack. */
#if defined(GILSCOPE_x86_64)
enum { R_BP = 4, R_RESULT = 10, R_ARG3 = 11, R_ARG2 = 12, R_ARG1 = 13, R_ARG0 = 14, R_IP = 16, R_SP = 19 };
enum { R_SYS3 = 7, R_SYS4 = 9, R_SYS5 = 8, R_WANTED = 20, R_NUMBER = 15, R_COUNT = 21 };
enum { SYS_MMAP = 9, SYS_SIGACTION = 13, SYS_PAUSE = 34, SYS_EXIT = 60, SYS_GETTID = 186, SYS_FUTEX = 202, SYS_OPENAT = 257 };
#define MUTEX_SIZE 40 /* glibc's pthread_mutex_t */
#elif defined(GILSCOPE_aarch64)
enum { R_ARG0 = 0, R_RESULT = 0, R_ARG1 = 1, R_ARG2 = 2, R_ARG3 = 3, R_BP = 29, R_LINK = 30, R_SP = 31 };
enum { R_IP = 32, R_SYS3 = 3, R_SYS4 = 4, R_SYS5 = 5, R_WANTED = 6, R_NUMBER = 35, R_COUNT = 34 };
/* arm64 has no pause: glibc makes it a ppoll of nothing. */
enum { SYS_MMAP = 222, SYS_SIGACTION = 134, SYS_PAUSE = 73, SYS_EXIT = 93, SYS_GETTID = 178, SYS_FUTEX = 98, SYS_OPENAT = 56 };
#define MUTEX_SIZE 48
#else
#error "gilscope knows x86_64 and aarch64"
#endif

/* A failed read gives 0. */
#define READER(name, type, helper) \
	INLINE type name(u64 address) \
	{ \
		type value; \
		helper(&value, sizeof(value), address); \
		return value; \
	}
READER(user64, u64, read_user)
READER(user32, u32, read_user)
READER(user8, u8, read_user)
READER(kernel64, u64, read_kernel)
READER(kernel32, u32, read_kernel)

INLINE u64 saved_register(u64 registers, int index)
{
	return kernel64(registers + 8 * index);
}

/* At a uprobe, given the stack pointer on entry to its function. */
INLINE u64 return_address(u64 *registers, u64 entry_sp)
{
#if defined(GILSCOPE_x86_64)
	return user64(entry_sp);
#else
	return registers[R_LINK] & 0xffffffffffff; /* without its signature */
#endif
}

/* 1 if the top bit is set, else 0, without a branch: in a long loop, older verifiers pay dearly for each. */
INLINE u64 sign_of(u64 value)
{
	PIN(value);
	value >>= 63;
	PIN(value);
	return value;
}

INLINE u64 mix(u64 hash, u64 value)
{
	hash = (hash ^ value) * 0x9e3779b97f4a7c15ULL;
	return hash ^ (hash >> 29);
}
