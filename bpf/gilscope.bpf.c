// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * The maps and the programs. This file holds all that differs between the engines: BCC rewrites map
 * calls only in the main file and outside macros, so each sits behind a small function.
 * tracer/engines/base.py gives the maps their sizes.
 */
#ifndef GILSCOPE_BCC
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef int s32;
typedef long long s64;
#endif

#include "gilscope.h"
#include "kernel.h"

#ifdef GILSCOPE_BCC

#define BPF_LICENSE Dual MIT/GPL
#define PROGRAM(section)

BPF_RINGBUF_OUTPUT(captures, SIZE_captures / PAGE_SIZE_HERE);
BPF_ARRAY(settings, struct settings, 1);
BPF_ARRAY(losses, struct loss, CAUSES);
BPF_HASH(processes, u32, struct process, SIZE_processes);
BPF_HASH(targets, u32, struct target, SIZE_targets);
BPF_HASH(threads, u32, struct thread, SIZE_threads);
BPF_TABLE("lru_hash", struct lock_key, struct lock, locks, SIZE_locks);
BPF_TABLE("lru_hash", u64, struct seen, seen, SIZE_seen);
BPF_RINGBUF_OUTPUT(events, SIZE_events / PAGE_SIZE_HERE);
BPF_RINGBUF_OUTPUT(orders, SIZE_orders / PAGE_SIZE_HERE);
BPF_RINGBUF_OUTPUT(notes, SIZE_notes / PAGE_SIZE_HERE);

INLINE struct settings *find_settings(u32 *key) { return settings.lookup(key); }
INLINE struct loss *find_loss(u32 *key) { return losses.lookup(key); }
INLINE struct process *find_process(u32 *key) { return processes.lookup(key); }
INLINE struct target *find_target(u32 *key) { return targets.lookup(key); }
INLINE struct thread *find_thread(u32 *key) { return threads.lookup(key); }
INLINE struct lock *find_lock(struct lock_key *key) { return locks.lookup(key); }
INLINE struct seen *find_seen(u64 *key) { return seen.lookup(key); }
INLINE long put_process(u32 *key, struct process *value) { return processes.update(key, value); }
INLINE long put_target(u32 *key, struct target *value) { return targets.update(key, value); }
INLINE long put_thread(u32 *key, struct thread *value) { return threads.update(key, value); }
INLINE long put_lock(struct lock_key *key, struct lock *value) { return locks.update(key, value); }
INLINE long put_seen(u64 *key, struct seen *value) { return seen.update(key, value); }
INLINE long delete_process(u32 *key) { return processes.delete(key); }
INLINE long delete_target(u32 *key) { return targets.delete(key); }
INLINE long delete_thread(u32 *key) { return threads.delete(key); }
INLINE long delete_lock(struct lock_key *key) { return locks.delete(key); }
INLINE long delete_seen(u64 *key) { return seen.delete(key); }
INLINE void *reserve_event(void) { return events.ringbuf_reserve(sizeof(struct event)); }
INLINE void *reserve_note(void) { return notes.ringbuf_reserve(sizeof(struct note)); }
INLINE void *reserve_capture(u64 size) { return captures.ringbuf_reserve(size); }
/* BCC 0.26 has no method for this. Until it loads them, it numbers maps -1, -2 and so on. */
INLINE u64 query_captures(u64 what) { return ring_query((void *)bpf_pseudo_fd(1, -1), what); }
INLINE long output_order(void *order, u64 size) { return orders.ringbuf_output(order, size, NO_WAKEUP); }

#else

#define PROGRAM(name) __attribute__((section(name), used))
char LICENSE[] PROGRAM("license") = "Dual MIT/GPL";

enum { HASH = 1, ARRAY = 2, LRU_HASH = 9, RINGBUF = 27 };
#define MAP(name, kind, key_type, value_type, entries) \
	struct { \
		int (*type)[kind], (*max_entries)[entries]; \
		int (*key_size)[sizeof(key_type)], (*value_size)[sizeof(value_type)]; \
	} name PROGRAM(".maps")
#define RING(name) struct { int (*type)[RINGBUF], (*max_entries)[1]; } name PROGRAM(".maps")

MAP(settings, ARRAY, u32, struct settings, 1);
MAP(losses, ARRAY, u32, struct loss, CAUSES);
MAP(processes, HASH, u32, struct process, 1);
MAP(targets, HASH, u32, struct target, 1);
MAP(threads, HASH, u32, struct thread, 1);
MAP(locks, LRU_HASH, struct lock_key, struct lock, 1);
MAP(seen, LRU_HASH, u64, struct seen, 1);
RING(events);
RING(orders);
RING(notes);
RING(captures);

HELPER(1, void *, map_find, void *, void *);
HELPER(2, long, map_put, void *, void *, void *, u64);
HELPER(3, long, map_delete, void *, void *);
HELPER(130, long, ring_output, void *, void *, u64, u64);
HELPER(131, void *, ring_reserve, void *, u64, u64);

INLINE struct settings *find_settings(u32 *key) { return map_find(&settings, key); }
INLINE struct loss *find_loss(u32 *key) { return map_find(&losses, key); }
INLINE struct process *find_process(u32 *key) { return map_find(&processes, key); }
INLINE struct target *find_target(u32 *key) { return map_find(&targets, key); }
INLINE struct thread *find_thread(u32 *key) { return map_find(&threads, key); }
INLINE struct lock *find_lock(struct lock_key *key) { return map_find(&locks, key); }
INLINE struct seen *find_seen(u64 *key) { return map_find(&seen, key); }
INLINE long put_process(u32 *key, struct process *value) { return map_put(&processes, key, value, 0); }
INLINE long put_target(u32 *key, struct target *value) { return map_put(&targets, key, value, 0); }
INLINE long put_thread(u32 *key, struct thread *value) { return map_put(&threads, key, value, 0); }
INLINE long put_lock(struct lock_key *key, struct lock *value) { return map_put(&locks, key, value, 0); }
INLINE long put_seen(u64 *key, struct seen *value) { return map_put(&seen, key, value, 0); }
INLINE long delete_process(u32 *key) { return map_delete(&processes, key); }
INLINE long delete_target(u32 *key) { return map_delete(&targets, key); }
INLINE long delete_thread(u32 *key) { return map_delete(&threads, key); }
INLINE long delete_lock(struct lock_key *key) { return map_delete(&locks, key); }
INLINE long delete_seen(u64 *key) { return map_delete(&seen, key); }
INLINE void *reserve_event(void) { return ring_reserve(&events, sizeof(struct event), 0); }
INLINE void *reserve_note(void) { return ring_reserve(&notes, sizeof(struct note), 0); }
INLINE void *reserve_capture(u64 size) { return ring_reserve(&captures, size, 0); }
INLINE u64 query_captures(u64 what) { return ring_query(&captures, what); }
INLINE long output_order(void *order, u64 size) { return ring_output(&orders, order, size, NO_WAKEUP); }

#endif

#include "threads.h"
#include "python.h"
#include "stacks.h"
#include "gil.h"
#include "locks.h"
#include "pylocks.h"
#include "steps.h"
#include "probes.h"
#include "waits.h"
#include "interrupts.h"
#include "processes.h"

PROGRAM("uprobe") int on_uprobe(u64 *ctx) { return handle_uprobe(ctx); }
PROGRAM("raw_tp") int on_sys_enter(u64 *ctx) { return handle_sys_enter(ctx[0], ctx[1]); }
PROGRAM("raw_tp") int on_sys_exit(u64 *ctx) { return handle_sys_exit(ctx[0], ctx[1]); }
PROGRAM("raw_tp") int on_signal_deliver(u64 *ctx) { return handle_signal(ctx[0], ctx[2]); }
PROGRAM("raw_tp") int on_signal_generate(u64 *ctx) { return handle_signal_sent(ctx[0], ctx[2], ctx[4]); }
PROGRAM("raw_tp") int on_sched_process_fork(u64 *ctx) { return handle_fork(ctx[0], ctx[1]); }
PROGRAM("raw_tp") int on_sched_process_exec(u64 *ctx) { return handle_exec(ctx[0]); }
PROGRAM("raw_tp") int on_sched_process_exit(u64 *ctx) { return handle_exit(ctx[0]); }
PROGRAM("raw_tp") int locate_recorder(u64 *ctx) { return handle_locate(); }
PROGRAM("perf_event") int on_timer(void *ctx) { return handle_timer(); }
PROGRAM("iter/task") int bpf_iter__task(void ***ctx) { return handle_task(ctx); }
