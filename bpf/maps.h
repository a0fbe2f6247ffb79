/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * The functions through which the probes use their maps and rings. gilscope.bpf.c defines them, because
 * BCC rewrites a map call only if it is in the main file and outside any macro.
 */
#pragma once

#include "gilscope.h"
#include "helpers.h"

/* Each of these returns a pointer into the map, or 0 if the key is not there. */
static __always_inline struct settings *lookup_settings(u32 *key);
static __always_inline struct loss *lookup_loss(u32 *cause);
static __always_inline struct summed_threads *lookup_summed_threads(u32 *key);
static __always_inline struct process *lookup_process(u32 *pid);
static __always_inline struct target *lookup_target(u32 *image);
static __always_inline struct thread *lookup_thread(u32 *tid);
static __always_inline struct lock *lookup_lock(struct lock_key *key);
static __always_inline struct seen *lookup_seen(u64 *key);

/* Each of these returns 0, or a negative error number. */
static __always_inline long update_process(u32 *pid, struct process *value);
static __always_inline long update_target(u32 *image, struct target *value);
static __always_inline long update_thread(u32 *tid, struct thread *value);
static __always_inline long update_lock(struct lock_key *key, struct lock *value);
static __always_inline long update_seen(u64 *key, struct seen *value);
static __always_inline long delete_process(u32 *pid);
static __always_inline long delete_target(u32 *image);
static __always_inline long delete_thread(u32 *tid);
static __always_inline long delete_lock(struct lock_key *key);
static __always_inline long delete_seen(u64 *key);

/* Each of these returns a record that the caller must submit or discard, or 0 if the ring is full. */
static __always_inline void *reserve_event(void);
static __always_inline void *reserve_note(void);
static __always_inline u32 *reserve_exec(void);
static __always_inline void *reserve_capture(u64 size);

/* Returns a property of the `captures` ring: BPF_RB_AVAIL_DATA or BPF_RB_RING_SIZE. */
static __always_inline u64 query_captures(u64 property);

/* Copies an order and its holds to the `orders` ring. Returns 0, or a negative error number. */
static __always_inline long output_order(void *order, u64 size);

/* Returns the only entry of the `settings` map. The verifier still requires a check for 0. */
static __always_inline struct settings *get_settings(void)
{
	u32 zero = 0;

	return lookup_settings(&zero);
}
