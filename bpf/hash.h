/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * The hash function behind sites, births and the keys of the `seen` map. Where 0 means "none", the caller
 * sets the lowest bit of the result.
 */
#pragma once

#include "helpers.h"

#define GOLDEN_RATIO_64_BITS 0x9e3779b97f4a7c15ULL

/* Returns `hash` with `value` mixed into it. */
static __always_inline u64 mix_hash(u64 hash, u64 value)
{
	hash = (hash ^ value) * GOLDEN_RATIO_64_BITS;
	return hash ^ (hash >> 29);
}
