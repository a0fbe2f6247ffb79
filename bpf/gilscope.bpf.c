// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * Defines the maps and the programs, for every engine. __init__.py defines the terms and lists the files.
 *
 * BCC rewrites a map call only if it is in this file and outside any macro. So each call sits in a small
 * function, written once for each engine, which maps.h declares for the other files.
 * tracer/sources/sizes.py gives the maps their sizes, and gilscope.h describes their contents.
 */
#include "gilscope.h"
#include "helpers.h"
#include "maps.h"
#include "processes.h"
#include "queries.h"
#include "scheduler.h"
#include "signals.h"
#include "timer.h"
#include "uprobes.h"

#ifdef GILSCOPE_BCC

#define BPF_LICENSE Dual MIT/GPL

BPF_RINGBUF_OUTPUT(captures, SIZE_captures / PAGE_SIZE_HERE);
BPF_ARRAY(settings, struct settings, 1);
BPF_ARRAY(losses, struct loss, CAUSES);
BPF_ARRAY(summed_threads, struct summed_threads, 1);
BPF_HASH(processes, u32, struct process, SIZE_processes);
BPF_HASH(targets, u32, struct target, SIZE_targets);
BPF_HASH(threads, u32, struct thread, SIZE_threads);
BPF_TABLE("lru_hash", struct lock_key, struct lock, locks, SIZE_locks);
BPF_TABLE("lru_hash", u64, struct seen, seen, SIZE_seen);
BPF_RINGBUF_OUTPUT(events, SIZE_events / PAGE_SIZE_HERE);
BPF_RINGBUF_OUTPUT(orders, SIZE_orders / PAGE_SIZE_HERE);
BPF_RINGBUF_OUTPUT(notes, SIZE_notes / PAGE_SIZE_HERE);
BPF_RINGBUF_OUTPUT(execs, EXECS_BYTES / PAGE_SIZE_HERE);

static __always_inline struct settings *lookup_settings(u32 *key) { return settings.lookup(key); }
static __always_inline struct loss *lookup_loss(u32 *key) { return losses.lookup(key); }
static __always_inline struct summed_threads *lookup_summed_threads(u32 *key) { return summed_threads.lookup(key); }
static __always_inline struct process *lookup_process(u32 *key) { return processes.lookup(key); }
static __always_inline struct target *lookup_target(u32 *key) { return targets.lookup(key); }
static __always_inline struct thread *lookup_thread(u32 *key) { return threads.lookup(key); }
static __always_inline struct lock *lookup_lock(struct lock_key *key) { return locks.lookup(key); }
static __always_inline struct seen *lookup_seen(u64 *key) { return seen.lookup(key); }
static __always_inline long update_process(u32 *key, struct process *value) { return processes.update(key, value); }
static __always_inline long update_target(u32 *key, struct target *value) { return targets.update(key, value); }
static __always_inline long update_thread(u32 *key, struct thread *value) { return threads.update(key, value); }
static __always_inline long update_lock(struct lock_key *key, struct lock *value)
{
	return locks.update(key, value);
}
static __always_inline long update_seen(u64 *key, struct seen *value) { return seen.update(key, value); }
static __always_inline long delete_process(u32 *key) { return processes.delete(key); }
static __always_inline long delete_target(u32 *key) { return targets.delete(key); }
static __always_inline long delete_thread(u32 *key) { return threads.delete(key); }
static __always_inline long delete_lock(struct lock_key *key) { return locks.delete(key); }
static __always_inline long delete_seen(u64 *key) { return seen.delete(key); }
static __always_inline void *reserve_event(void) { return events.ringbuf_reserve(sizeof(struct event)); }
static __always_inline void *reserve_note(void) { return notes.ringbuf_reserve(sizeof(struct note)); }
static __always_inline u32 *reserve_exec(void) { return execs.ringbuf_reserve(sizeof(u32)); }
static __always_inline void *reserve_capture(u64 size) { return captures.ringbuf_reserve(size); }
/* BCC 0.26 has no method for this. It numbers maps -1, -2 and so on until it loads them, and `captures` is first. */
static __always_inline u64 query_captures(u64 property)
{
	return bpf_ringbuf_query((void *)bpf_pseudo_fd(1, -1), property);
}
static __always_inline long output_order(void *order, u64 size)
{
	return orders.ringbuf_output(order, size, BPF_RB_NO_WAKEUP);
}

/* BCC puts each program in a section of its own choosing. It needs its SEC() back afterwards, for the license. */
#pragma push_macro("SEC")
#undef SEC
#define SEC(name)

#else

char LICENSE[] SEC("license") = "Dual MIT/GPL";

/* tracer/sources/ebpf/engines/builtin.py repeats these definitions. */
#define SIZED_AT_LOAD 1 /* The loader sets the real size. */

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 1);
	__type(key, u32);
	__type(value, struct settings);
} settings SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, CAUSES);
	__type(key, u32);
	__type(value, struct loss);
} losses SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 1);
	__type(key, u32);
	__type(value, struct summed_threads);
} summed_threads SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, SIZED_AT_LOAD);
	__type(key, u32);
	__type(value, struct process);
} processes SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, SIZED_AT_LOAD);
	__type(key, u32);
	__type(value, struct target);
} targets SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, SIZED_AT_LOAD);
	__type(key, u32);
	__type(value, struct thread);
} threads SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_LRU_HASH);
	__uint(max_entries, SIZED_AT_LOAD);
	__type(key, struct lock_key);
	__type(value, struct lock);
} locks SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_LRU_HASH);
	__uint(max_entries, SIZED_AT_LOAD);
	__type(key, u64);
	__type(value, struct seen);
} seen SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, SIZED_AT_LOAD);
} events SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, SIZED_AT_LOAD);
} orders SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, SIZED_AT_LOAD);
} notes SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, EXECS_BYTES);
} execs SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, SIZED_AT_LOAD);
} captures SEC(".maps");

static __always_inline struct settings *lookup_settings(u32 *key) { return bpf_map_lookup_elem(&settings, key); }
static __always_inline struct loss *lookup_loss(u32 *key) { return bpf_map_lookup_elem(&losses, key); }
static __always_inline struct summed_threads *lookup_summed_threads(u32 *key)
{
	return bpf_map_lookup_elem(&summed_threads, key);
}
static __always_inline struct process *lookup_process(u32 *key) { return bpf_map_lookup_elem(&processes, key); }
static __always_inline struct target *lookup_target(u32 *key) { return bpf_map_lookup_elem(&targets, key); }
static __always_inline struct thread *lookup_thread(u32 *key) { return bpf_map_lookup_elem(&threads, key); }
static __always_inline struct lock *lookup_lock(struct lock_key *key) { return bpf_map_lookup_elem(&locks, key); }
static __always_inline struct seen *lookup_seen(u64 *key) { return bpf_map_lookup_elem(&seen, key); }
static __always_inline long update_process(u32 *key, struct process *value)
{
	return bpf_map_update_elem(&processes, key, value, BPF_ANY);
}
static __always_inline long update_target(u32 *key, struct target *value)
{
	return bpf_map_update_elem(&targets, key, value, BPF_ANY);
}
static __always_inline long update_thread(u32 *key, struct thread *value)
{
	return bpf_map_update_elem(&threads, key, value, BPF_ANY);
}
static __always_inline long update_lock(struct lock_key *key, struct lock *value)
{
	return bpf_map_update_elem(&locks, key, value, BPF_ANY);
}
static __always_inline long update_seen(u64 *key, struct seen *value)
{
	return bpf_map_update_elem(&seen, key, value, BPF_ANY);
}
static __always_inline long delete_process(u32 *key) { return bpf_map_delete_elem(&processes, key); }
static __always_inline long delete_target(u32 *key) { return bpf_map_delete_elem(&targets, key); }
static __always_inline long delete_thread(u32 *key) { return bpf_map_delete_elem(&threads, key); }
static __always_inline long delete_lock(struct lock_key *key) { return bpf_map_delete_elem(&locks, key); }
static __always_inline long delete_seen(u64 *key) { return bpf_map_delete_elem(&seen, key); }
static __always_inline void *reserve_event(void) { return bpf_ringbuf_reserve(&events, sizeof(struct event), 0); }
static __always_inline void *reserve_note(void) { return bpf_ringbuf_reserve(&notes, sizeof(struct note), 0); }
static __always_inline u32 *reserve_exec(void) { return bpf_ringbuf_reserve(&execs, sizeof(u32), 0); }
static __always_inline void *reserve_capture(u64 size) { return bpf_ringbuf_reserve(&captures, size, 0); }
static __always_inline u64 query_captures(u64 property) { return bpf_ringbuf_query(&captures, property); }
static __always_inline long output_order(void *order, u64 size)
{
	return bpf_ringbuf_output(&orders, order, size, BPF_RB_NO_WAKEUP);
}

#endif

/* The programs. At a raw tracepoint, `ctx` holds the tracepoint's arguments. BCC knows an iterator by its name. */
SEC("uprobe") int on_uprobe(u64 *ctx) { return handle_uprobe(ctx); }
SEC("raw_tp") int on_sched_switch(u64 *ctx) { return handle_switch(ctx[0], ctx[1], ctx[2]); }
SEC("raw_tp") int on_sched_waking(u64 *ctx) { return handle_waking(ctx, ctx[0]); }
SEC("raw_tp") int on_signal_deliver(u64 *ctx) { return handle_signal(ctx[0], ctx[2]); }
SEC("raw_tp") int on_signal_generate(u64 *ctx) { return handle_signal_sent(ctx[0], ctx[2], ctx[4]); }
SEC("raw_tp") int on_sched_process_fork(u64 *ctx) { return handle_fork(ctx[0], ctx[1]); }
SEC("raw_tp") int on_sched_process_exec(u64 *ctx) { return handle_exec(ctx[0]); }
SEC("raw_tp") int on_sched_process_exit(u64 *ctx) { return handle_exit(ctx[0]); }
SEC("raw_tp") int locate_recorder(u64 *ctx) { return handle_locate_recorder(); }
SEC("perf_event") int on_timer(void *ctx) { return handle_timer(); }
SEC("iter/task") int bpf_iter__task(void ***ctx) { return handle_task(ctx); }

#ifdef GILSCOPE_BCC
#pragma pop_macro("SEC")
#endif
