/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * The kernel's BPF helpers, and the macros that guide the compiler and the verifier. This file stands in
 * for libbpf's bpf_helpers.h, which the build doesn't have, and uses the same names.
 */
#pragma once

#include "types.h"

/* Under BCC, the kernel's headers may have defined these already. */
#undef __always_inline
#undef barrier
#undef barrier_var

#define __always_inline inline __attribute__((always_inline))

#ifdef GILSCOPE_PRELOAD
#include "preload/helpers.h"
#else

/* Makes the compiler forget what is in memory, so that branches join again and the verifier can prune. */
#define barrier() asm volatile("" ::: "memory")

/* Makes the compiler test and use the same register, which is how the verifier learns a value's bounds. */
#define barrier_var(value) asm volatile("" : "+r"(value))

/*
 * Makes the verifier save its state at this point, so that paths can join here. It saves only every few
 * jumps, so this inserts empty jumps, which the verifier later removes. Older verifiers can't join two
 * paths once each has reserved a ring's record, so use this before the reservation.
 */
#define verifier_checkpoint() asm volatile(THREE_JUMPS THREE_JUMPS THREE_JUMPS ::: "memory")
#define THREE_JUMPS "goto +0; goto +0; goto +0;"

/*
 * A helper is called through its number. The signatures differ from libbpf's in two ways: an address that
 * the probes can't dereference is a u64, and a time is signed.
 *
 * These are macros so that they replace BCC's declarations, and all engines call the same helpers. BCC
 * would otherwise substitute bpf_probe_read for the readers when it can't find them in /proc/kallsyms.
 */
#undef bpf_probe_read_kernel
#undef bpf_probe_read_user
#undef bpf_probe_read_user_str
#define HELPER(number, result, ...) ((result (*)(__VA_ARGS__))number)
#define bpf_ktime_get_ns HELPER(5, s64, void)
#define bpf_get_current_pid_tgid HELPER(14, u64, void)
#define bpf_get_current_comm HELPER(16, long, void *out, u32 size)
#define bpf_get_current_task HELPER(35, u64, void)
#define bpf_probe_read_user HELPER(112, long, void *out, u32 size, u64 address)
#define bpf_probe_read_kernel HELPER(113, long, void *out, u32 size, u64 address)
#define bpf_probe_read_user_str HELPER(114, long, void *out, u32 size, u64 address)
#define bpf_seq_write HELPER(127, long, void *seq_file, void *data, u32 size)
#define bpf_ringbuf_submit HELPER(132, void, void *record, u64 flags)
#define bpf_ringbuf_discard HELPER(133, void, void *record, u64 flags)
#define bpf_ringbuf_query HELPER(134, u64, void *ring, u64 property)
#define bpf_get_current_task_btf HELPER(158, void *, void)
#define bpf_get_attach_cookie HELPER(174, u64, void *ctx)
#define bpf_task_pt_regs HELPER(175, u64, void *task)

/* BCC supplies its own versions of the rest, and has its own syntax for maps. */
#ifndef GILSCOPE_BCC
#define bpf_map_lookup_elem HELPER(1, void *, void *map, void *key)
#define bpf_map_update_elem HELPER(2, long, void *map, void *key, void *value, u64 flags)
#define bpf_map_delete_elem HELPER(3, long, void *map, void *key)
#define bpf_ringbuf_output HELPER(130, long, void *ring, void *data, u64 size, u64 flags)
#define bpf_ringbuf_reserve HELPER(131, void *, void *ring, u64 size, u64 flags)

#define SEC(name) __attribute__((section(name), used))
#define __uint(name, value) int (*name)[value]
#define __type(name, type) typeof(type) *name

enum { BPF_MAP_TYPE_HASH = 1, BPF_MAP_TYPE_ARRAY = 2, BPF_MAP_TYPE_LRU_HASH = 9, BPF_MAP_TYPE_RINGBUF = 27 };
enum { BPF_ANY = 0 };
#endif

/* Whether to read an address only on the chance that it shows something. Here that is always cheap enough. */
#define is_worth_reading(address) 1

#endif

#ifndef GILSCOPE_BCC
enum { BPF_RB_NO_WAKEUP = 1, BPF_RB_FORCE_WAKEUP = 2 };
enum { BPF_RB_AVAIL_DATA = 0, BPF_RB_RING_SIZE = 1 };
#endif

/* Returns the top bit, 0 or 1, without a branch. Branches in long loops are expensive for older verifiers. */
static __always_inline u64 sign_bit(u64 value)
{
	barrier_var(value);
	value >>= 63;
	barrier_var(value);
	return value;
}
