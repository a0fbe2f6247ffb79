/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* What the shared rules call in place of the kernel's helpers. reads.h and rings.h define the functions. */
#pragma once

#include "../types.h"

/* There is no verifier to guide. */
#define barrier() ((void)0)
#define barrier_var(value) ((void)0)
#define verifier_checkpoint() ((void)0)

#define bpf_get_current_task() 0
#define bpf_task_pt_regs(task) own_registers()
#define bpf_probe_read_kernel(out, size, address) __builtin_memcpy(out, (void *)(address), size) /* of those */
#define bpf_ringbuf_submit(record, flags) ((void)0) /* The end of a hit publishes its records. */

static __always_inline u64 own_registers(void);
static __always_inline long bpf_probe_read_user(void *out, u32 size, u64 address);
static long bpf_probe_read_user_str(void *out, u32 size, u64 address);
static __always_inline int is_worth_reading(u64 address);
static void bpf_ringbuf_discard(void *record, u64 flags);
