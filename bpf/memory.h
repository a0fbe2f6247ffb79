/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Reads single values from the traced process's memory and from the kernel's. A failed read gives 0. */
#pragma once

#include "helpers.h"

#define WORD_BYTES 8
#define ADDRESS_BITS 48 /* A user address fits in this many bits. */
#define ADDRESS_MASK ((1ULL << ADDRESS_BITS) - 1)

#define DEFINE_READER(name, type, helper) \
	static __always_inline type name(u64 address) \
	{ \
		type value; \
		helper(&value, sizeof(value), address); \
		return value; \
	}
DEFINE_READER(read_u64, u64, bpf_probe_read_user)
DEFINE_READER(read_u32, u32, bpf_probe_read_user)
DEFINE_READER(read_u8, u8, bpf_probe_read_user)
DEFINE_READER(read_kernel_u64, u64, bpf_probe_read_kernel)
DEFINE_READER(read_kernel_u32, u32, bpf_probe_read_kernel)
