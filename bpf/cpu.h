/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Each CPU's registers and system call numbers, spelled out so that the probes need no kernel header. */
#pragma once

#include "helpers.h"
#include "memory.h"

/*
 * Each REG_ is the index of a word in struct pt_regs. A system call's first three arguments are in the same
 * registers as a function's. The BPF stack is small, so the probe on a sleep copies only the first
 * SYSCALL_REGS_WORDS words. A capture copies CAPTURED_REGS_WORDS.
 */
#if defined(GILSCOPE_x86_64)
enum { REG_ARG0 = 14, REG_ARG1 = 13, REG_ARG2 = 12, REG_ARG3 = 11, REG_RESULT = 10 };
enum { REG_IP = 16, REG_FLAGS = 18, REG_SP = 19, REG_BP = 4 };
enum { REG_SYSCALL_NUMBER = 15, REG_SYSCALL_ARG3 = 7, REG_SYSCALL_ARG4 = 9 };
enum { SYSCALL_REGS_WORDS = 20, CAPTURED_REGS_WORDS = 21 };
enum { SYS_POLL = 7, SYS_PPOLL = 271, SYS_SELECT = 23, SYS_PSELECT = 270 };
enum { SYS_EXIT = 60, SYS_FUTEX = 202, SYS_CLOCK_NANOSLEEP = 230 };
enum { SYS_RESTART = 219, SYS_PAUSE = 34 };
#elif defined(GILSCOPE_aarch64)
enum { REG_ARG0 = 0, REG_ARG1 = 1, REG_ARG2 = 2, REG_ARG3 = 3, REG_RESULT = 0 };
enum { REG_IP = 32, REG_SP = 31, REG_BP = 29, REG_LINK = 30 };
enum { REG_SYSCALL_NUMBER = 35, REG_SYSCALL_ARG3 = 3, REG_SYSCALL_ARG4 = 4 };
enum { SYSCALL_REGS_WORDS = 5, CAPTURED_REGS_WORDS = 34 };
enum { SYS_POLL = 73, SYS_PPOLL = 73, SYS_SELECT = 72, SYS_PSELECT = 72 };
enum { SYS_EXIT = 93, SYS_FUTEX = 98, SYS_CLOCK_NANOSLEEP = 115 };
enum { SYS_RESTART = 128 };
enum { SYS_PAUSE = 73 }; /* arm64 has no pause call, so glibc calls ppoll with nothing to poll. */
#else
#error "gilscope knows x86_64 and aarch64"
#endif

/* Returns one register from the struct pt_regs at the kernel address `registers`. */
static __always_inline u64 saved_register(u64 registers, int index)
{
	return read_kernel_u64(registers + WORD_BYTES * index);
}

/* Returns the return address of the function that a uprobe hit, given the stack pointer on entry to it. */
static __always_inline u64 return_address(u64 *registers, u64 entry_sp)
{
#if defined(GILSCOPE_x86_64)
	return read_u64(entry_sp);
#else
	return registers[REG_LINK] & ADDRESS_MASK; /* Pointer authentication signs the upper bits. */
#endif
}

/* Returns whether the last comparison found its two sides equal. No probe asks that on arm64. */
static __always_inline int is_zero_flag_set(u64 *registers)
{
#if defined(GILSCOPE_x86_64)
	return registers[REG_FLAGS] >> 6 & 1;
#else
	return 0;
#endif
}
