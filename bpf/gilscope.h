/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Defines what the probes and the recorder share: the records in the rings, and the values in the maps.
 * __init__.py defines the terms.
 *
 * tracer/sources/abi.py parses this file, so keep to one field a line, and to plain numbers in defines.
 *
 * Times are CLOCK_MONOTONIC nanoseconds. A `pid` or a `tid` is an id in the recorder's PID namespace. An
 * `ns_tid`, or native id, is a thread's id in its own namespace, which is the one that glibc stores in locks.
 */
#pragma once

#include "types.h"

#define MAX_HELD 16 /* holds in a thread's list. Before that is full, they are set aside: see holds.h. */
#define UNLISTED_RELEASE 1 /* The `arg` of a RELEASE that may end a hold which was set aside. */
#define MAX_FRAMES 256 /* Python frames in a capture */
#define MAX_NEW_CODES 64 /* code objects sent with a capture */
#define MAX_PAGES 16 /* pages of native stack sent with a capture */
#define MAX_SECTIONS 4 /* nested critical sections in a capture */
#define MAX_REGISTERS 34 /* words of struct pt_regs, on the CPU that needs most */
#define STACK_PAGE_BYTES 4096
#define TEXT_BYTES 504
#define SMALL_TABLE_BYTES 1024 /* A line table is sent in a record of one of these two sizes. */
#define LARGE_TABLE_BYTES 65536
#define FRAME_COPY_WORDS 16 /* room for the start of a Python frame; a power of two */
#define CALL_ARGUMENTS 5 /* of a system call, that are kept */
#define FILE_LISTENS 65536 /* a bit for a socket that listens */
#define TIMER_PERIOD_NS 10300000 /* between two samples on one CPU; out of step with the switch interval */
#define MIN_READY_NS 100000 /* A shorter time without a CPU makes no event. */
#define HITS_PER_SLEEP 2 /* what a sleep and its wake-up cost, with the recorder's work; a summed one costs 1 */
#define SHORT_WAIT_NS 3000000 /* Only shorter waits are ever summed: see short_waits.h. */
#define SUMMING_PERIOD_NS 47000000
#define MAX_SUMMED_THREADS 256 /* at one time, on the whole host */
#define SUMMED_TIME_BITS 24 /* The `arg` of a SUMMED has microseconds in these low bits, and a count above them. */
#define UNKNOWN_STATUS 4294967295 /* in place of a wait status that nobody has seen */
#define UNKNOWN_WAKER 4294967295 /* in place of a tid: a task outside the recorder's PID namespace */

/* How much is traced: waits only, the GIL too, or every lock too. */
enum level { LEVEL_WAITS = 1, LEVEL_GIL = 2, LEVEL_LOCKS = 3 };

/* What an event says. tracefile/events.py explains this enum, `flag` and `teardown`. */
enum type {
	TYPE_ACQUIRE = 1, TYPE_RELEASE = 2, TYPE_WAIT = 3, TYPE_WOKEN = 4, TYPE_SAMPLE = 5, TYPE_ENSURE = 6,
	TYPE_ENSURE_RELEASE = 7, TYPE_THREAD_START = 8, TYPE_THREAD_EXIT = 9, TYPE_FORK = 10,
	TYPE_FINALIZE = 11, TYPE_TEARDOWN = 12, TYPE_SIGNAL = 13, TYPE_THROW = 14, TYPE_SUSPEND = 15,
	TYPE_RESUME = 16, TYPE_GIL_ENABLED = 17, TYPE_RUNNING = 19, TYPE_READY = 20, TYPE_SUMMED = 21,
	TYPE_LABEL = 22,
};

/* What sort of lock an event is about. tracefile/kinds.py has the traits of each kind. */
enum kind {
	KIND_NONE = 0, KIND_GIL = 1, KIND_MUTEX = 2, KIND_RWLOCK = 3, KIND_PY_LOCK = 4, KIND_PY_RLOCK = 5,
	KIND_PY_THREAD = 6, KIND_PY_MUTEX = 7, KIND_GUARD = 8, KIND_ONCE = 9, KIND_FUTEX = 10, KIND_IDLE = 11,
	KIND_WORLD = 12,
};

enum flag {
	FLAG_HOLDS_GIL = 1, FLAG_PENDING = 2, FLAG_SHARED = 4, FLAG_TRY = 8, FLAG_CONDITION = 16,
	FLAG_SIGNAL = 32, FLAG_TIMED_OUT = 64, FLAG_PROVEN = 128, FLAG_NO_THREAD_STATE = 256, FLAG_FATAL = 512,
	FLAG_VFORK = 1024, FLAG_NO_FUTEX = 2048, FLAG_NEW_CONTEXT = 4096, FLAG_STOPPED = 8192,
	FLAG_LAST_HOLD = 16384, FLAG_CALLS_PYTHON = 32768,
};

enum teardown {
	TEARDOWN_ASKED = 1, TEARDOWN_ENSURE = 2, TEARDOWN_RELEASE = 3, TEARDOWN_ENDED = 4, TEARDOWN_PARKED = 5,
};

/* Which function a uprobe is on. tracer/sources/ops.py explains this enum and `hint`. */
enum op {
	OP_RESULT = 1, OP_THREAD_EXIT = 2, OP_THROW = 3, OP_STOP_WORLD = 4, OP_START_WORLD = 5,
	OP_WARN_FORMAT = 6, OP_SIGACTION = 7, OP_NATIVE_ID = 8, OP_MESSAGE = 9,
	OP_COND_SIGNAL = 10, OP_ENSURE = 11, OP_ENSURE_RELEASE = 12, OP_SUSPEND = 13, OP_RESUME = 14,
	OP_MUTEX_LOCK = 20, OP_MUTEX_UNLOCK = 21, OP_MUTEX_TRY = 22, OP_COND_WAIT = 23, OP_INIT = 24,
	OP_DESTROY = 25, OP_RW_READ = 26, OP_RW_WRITE = 27, OP_RW_TRY_READ = 28, OP_RW_TRY_WRITE = 29,
	OP_RW_UNLOCK = 30, OP_SEM_WAIT = 31, OP_SEM_TRY = 32, OP_SEM_TRIED = 33, OP_SEM_POST = 34,
	OP_GUARD_ACQUIRE = 35, OP_GUARD_RELEASE = 36, OP_ONCE = 37, OP_ONCE_DONE = 38, OP_IMPORT = 39,
	OP_LOCK_ACQUIRE = 40, OP_RLOCK_ACQUIRE = 41, OP_LOCK_RELEASE = 42, OP_RLOCK_RELEASE = 43,
	OP_RLOCK_RELEASE_ALL = 44, OP_LOCK_DEALLOC = 45, OP_RLOCK_DEALLOC = 46, OP_LOCK_REINIT = 47,
	OP_RLOCK_REINIT = 48, OP_DELETE = 49,
	OP_PYTHREAD_ACQUIRE = 50, OP_PYTHREAD_RELEASE = 51,
	OP_PYTHREAD_TRIED = 52,
};

enum hint {
	HINT_NO_ARGUMENTS = 1, HINT_FASTCALL = 2, HINT_IN_ARGUMENT = 4, HINT_TIMEOUT = 8, HINT_FROM_FRAME_POINTER = 16,
	HINT_TRY = 32, HINT_ONLY_KNOWN_LOCKS = 64, HINT_ONLY_TRIES = 128,
	HINT_SUCCEEDED = 256, /* Only the preloaded library gives this one, for a SEM_TRIED. */
};

/* The eight bytes that the recorder attaches to a uprobe, to say what a hit of it means. */
struct cookie {
	u8 op;
	u8 hint;
	u8 pushed; /* words that the function has pushed on the stack before this instruction */
	u8 stepped; /* 1 if the kernel single-steps the instruction */
	u16 arguments; /* In an inlined copy, 4 bits for each argument: 1 more than its word in struct pt_regs. */
	u16 token; /* The hit is ignored unless this is the low half of the target's `attachment` or `window`. */
};

/* ---- The `events` ring ---- */

/*
 * One thing that a thread did. tracefile/events.py says what the fields mean for each type. Here the `arg` of a
 * WOKEN is still the waker's tid.
 */
struct event {
	s64 time;
	u64 lock; /* the lock's address, with the low 16 bits of its birth above it */
	u64 site; /* 0 if the event has no stack */
	u32 tid;
	u32 image;
	u32 arg;
	u16 flags;
	u8 type;
	u8 kind;
};

/* ---- The `orders` ring ---- */

/* A lock that a thread holds, or its request for one. */
struct hold {
	s64 since;
	u64 lock; /* as in struct event */
	u64 site; /* where the lock was asked for */
	u32 birth; /* as in struct lock, or 0 if it is not known */
	u16 flags;
	u8 kind;
	u8 recursive; /* 1 if an unlock may leave the mutex held */
};

/*
 * A blocking request for a lock. In the ring it is followed by the holds that its thread had listed just then.
 * If the request has no kind, there is none: those holds, except the initializers', are being set aside.
 */
struct order {
	struct hold request;
	struct hold gil; /* Its `lock` is 0 if the thread holds no GIL. */
	s64 deep_since; /* since when the thread has had holds set aside, or 0 */
	u32 tid;
	u32 image;
	u32 count; /* how many times this order has been made, at least */
	u32 depth; /* how many holds follow */
};

/* ---- The `notes` ring, which is separate so that no flood of events delays a note ---- */

/* What a record is. Those up to WHAT_MAPPING are notes, and the rest are in the `captures` ring. */
enum what {
	WHAT_THREAD = 1, WHAT_THREAD_END = 2, WHAT_FORK = 3, WHAT_VFORK = 4, WHAT_EXEC = 5, WHAT_EXIT = 6,
	WHAT_INTERVAL = 7, WHAT_MANY_DELETES = 8, WHAT_MISSED_HOLD = 9, WHAT_MAPPING = 10, WHAT_CAPTURE = 11,
	WHAT_PAGE = 12, WHAT_CODE = 13, WHAT_TABLE = 14,
	/* These are notes too, of the preloaded library: it has begun to watch an image, or has had to stop. */
	WHAT_WATCHED = 15, WHAT_UNWATCHED = 16,
	WHAT_EXECING = 17, /* It is about to become the program `name`. With no name, that has failed. */
};

/* News of a process, a thread or an executable mapping. A mapping's note has only its pid, and no `image`. */
struct note {
	u32 what;
	u32 image;
	s64 time;
	u32 pid;
	u32 tid;
	u32 ns_tid;
	/*
	 * At a fork or an exec, `arg` is the earlier image. At an exit, it is the wait status. At a thread's end, it
	 * is 1 if the thread ended by itself while others go on. For a new switch interval, it is that in microseconds.
	 */
	u32 arg;
	/* These three and `path` are a mapping's. The preloaded library also says here where it keeps its state. */
	u64 address;
	u64 length;
	u64 offset; /* in the file */
	char name[16]; /* the kernel's name for the thread that was running */
	char path[512];
};

/* ---- The `captures` ring: a stack's pages, its `struct capture`, then any code objects that are new ---- */

/* The characters of a string, cut short if they don't fit. */
struct text {
	u32 width; /* bytes per character, as in a Python string; 0 if there is no text */
	u32 size; /* in bytes */
	u8 data[TEXT_BYTES];
};

/* The names of a Python code object. Its line table comes just before it, as a blob. */
struct code {
	u32 what;
	s32 first_line;
	u64 key; /* what frames call this code object */
	struct text name;
	struct text file;
};

/* The head of a copy of memory: a page of a native stack, or a code object's line table. */
struct blob {
	u32 what;
	u32 size; /* bytes that follow; 0 if the memory could not be read */
	u64 key; /* the site of a page, or the key of a table's code object */
	s64 time; /* of a page's capture; 0 for a table */
};

/* One Python frame of a capture. */
struct frame {
	u64 code; /* the key of its code object, or 0 if the frame runs no Python code */
	u64 address;
	s32 instruction; /* an offset in the bytecode, in bytes; up to 3.10, f_lasti */
	u32 entry; /* 1 if a native call of the interpreter starts at this frame */
};

/* A code object that a capture refers to, and that the recorder has not been sent yet. */
struct new_code {
	u64 address;
	u64 key;
};

/* The stack of a new site. The native stack's pages come before it in the ring, as blobs. */
struct capture {
	u32 what;
	u32 image;
	s64 time;
	u64 site; /* 0 if only the thread's name was wanted */
	u64 sp; /* the address at which the pages start, or 0 if there are none */
	u64 registers[MAX_REGISTERS]; /* struct pt_regs, if `sp` is not 0 */
	u64 sections[MAX_SECTIONS]; /* the open critical sections, innermost first, then zeros */
	u32 ns_tid; /* the thread whose stack this is */
	s32 call; /* For a WAIT: the number of its system call, or -1 for a page fault. */
	u64 arguments[CALL_ARGUMENTS]; /* those of that call */
	u32 files; /* bit N is set if one of its descriptors has the file type N in st_mode; also FILE_LISTENS */
	u32 flags; /* the event's */
	u32 is_main; /* 1 if this is the first thread of its process */
	u16 depth; /* how many of `frames` are set */
	u8 type;
	u8 kind;
	u64 cut; /* not 0 if there were more Python frames */
	struct text thread_name;
	struct text text; /* a THROW's type, the module of a GIL_ENABLED, or a LABEL's name */
	struct frame frames[MAX_FRAMES]; /* innermost first */
	u64 new_count; /* This field and the next are only the probes' working space. */
	struct new_code new_codes[MAX_NEW_CODES];
};

/* ---- What the task iterator writes ---- */

/* The struct pt_regs with which a thread last entered the kernel. */
struct task_registers {
	u64 tid;
	u64 registers[MAX_REGISTERS];
};

/* ---- Maps ---- */

/* Offsets in CPython's structs, or -1 where a version has no such field. tracer/cpython/layout.py explains each. */
struct layout {
	s32 runtime_finalizing;
	s32 runtime_gil;
	s32 runtime_tss_key;
	s32 interp_gil_pointer;
	s32 interp_own_gil;
	s32 gil_cond;
	s32 tstate_interp;
	s32 tstate_frame;
	s32 cframe_frame;
	s32 tstate_thread_id;
	s32 tstate_section;
	s32 tstate_context_version;
	s32 tstate_stack_top;
	s32 frame_previous;
	s32 frame_code;
	s32 frame_instruction;
	s32 frame_is_entry;
	s32 frame_owner;
	s32 frame_tlbc;
	s32 frame_locals;
	s32 code_name;
	s32 code_qualname;
	s32 code_file;
	s32 code_first_line;
	s32 code_line_table;
	s32 code_bytecode;
	s32 code_tlbc;
	s32 object_type;
	s32 var_size;
	s32 bytes_data;
	s32 tuple_items;
	s32 str_length;
	s32 str_state;
	s32 str_kind_shift;
	s32 str_ascii_data;
	s32 str_compact_data;
	s32 type_dict_offset;
	s32 type_cached_keys;
	s32 object_dict_before;
	s32 object_values_before;
	s32 object_inline_values;
	s32 values_items;
	s32 dict_keys;
	s32 dict_values;
	s32 keys_size;
	s32 keys_log2_index_bytes;
	s32 keys_indices;
	s32 lock_semaphore;
	s32 lock_mutex;
	s32 rlock_semaphore;
	s32 rlock_mutex;
	s32 rlock_owner;
	s32 rlock_count;
};

#define LOW_SIGNALS 16 /* Signals up to SIGTERM are recorded. */
#define STEPPED_WEIGHT 4 /* A single-stepped uprobe counts as this many hits. */

/* A process that we follow, in the `processes` map, by pid. Once it is there, only the probes change it. */
struct process {
	u32 image;
	u32 unused; /* padding */
	u64 hits; /* how many uprobes it has hit, for the overhead limit */
	u64 sleeps; /* what its threads' sleeps have cost, in hits */
	s64 signalled[LOW_SIGNALS]; /* when it was last sent each signal that it doesn't ignore */
};

/* An image that runs an interpreter, in the `targets` map, by image. The recorder writes it, and a fork copies it. */
struct target {
	u64 runtime; /* the address of _PyRuntime */
	u64 true_address; /* the address of True */
	u64 text_start; /* The file that has the interpreter is mapped from here to `text_end`. */
	u64 text_end;
	u64 tls_index; /* If this is not 0, `tstate_slot` counts from its variable. An odd one is a TLS descriptor. */
	s32 tstate_slot; /* from the thread pointer to where the thread state is kept; 0 if unknown */
	s32 pthread_offset; /* from the thread pointer to struct pthread */
	s32 tid_offset; /* of the native id in struct pthread */
	u32 frame_size; /* the bytes at the start of a frame that the probes copy */
	u16 parking_lot; /* 1 if this version has PyMutex */
	u16 free_threaded;
	u32 level;
	u32 attachment; /* the token of the probes that are always on */
	u32 window; /* the token of the probes of `level`; 0 at LEVEL_WAITS */
	u32 waits_per_period; /* how many short waits for the GIL are recorded in each period; 0 for all */
	struct layout layout;
	/* The probes write the rest. */
	u64 order_round; /* An order is new if it has not been made in this round: see labels.h. */
	s64 period_end; /* when the present SUMMING_PERIOD_NS is over */
	u64 waits_in_period; /* how many have been recorded in it */
	u64 imbalances; /* how often the acquires and releases of a lock did not balance: see balance.h */
	u32 deletes_left; /* how many more calls of operator delete are watched: see lifetimes.h */
	u32 handovers; /* counts the holds that were ended by a thread other than their holder */
	u64 finalizer; /* the pthread_t of the thread that runs Py_Finalize, with its lowest bit set */
	s64 next_sample; /* the earliest time at which a waiter may sample the GIL's holder again */
	s64 starved; /* when a waiter last found that a GIL had not moved for two switch intervals */
	u64 starved_gil; /* the address of that GIL */
	s64 next_native_capture; /* the earliest time at which the timer may capture a thread without Python */
	u64 sampled_stacks; /* how many stacks the timer has captured */
	u64 switch_interval; /* in microseconds, as a waiter for the GIL last found it */
};

/* The key of the `locks` map. */
struct lock_key {
	u64 address;
	u64 image;
};

/*
 * What is known of a lock, in the `locks` map. The map has Python locks and semaphores, which record no
 * owner themselves, the native locks whose initialization was seen, and those whose deletion is watched for.
 */
struct lock {
	u64 object; /* the field of the Lock or RLock that points to this semaphore */
	u32 birth; /* a number that tells this lock from others that lived at its address; 0 for the first one seen */
	u32 born_in; /* the token of the window in which it got that number */
	u32 holder; /* a tid, or 0 */
	u32 held_in; /* the token of the window in which `holder` took it */
	u32 free_in; /* the token of the window in which a PyMutex was released, if nobody has wanted it since */
	u16 kind;
	u16 signal; /* 1 once it has turned out to be a signal: see pylocks.h */
};

/* Something that has been sent, in the `seen` map, by its hash: a site, a code object, an order or a place. */
struct seen {
	u32 count; /* how many times an order was made, or how many stacks a place has */
	u32 tid; /* the only thread that has made this order, or 0 */
	u64 site; /* the latest site of this place: see needs_own_stack() in sites.h */
};

/* The work that a handler has planned for run_step(). It lives in a map, where the verifier doesn't track it. */
struct step {
	struct hold request; /* the event's time, lock, site, flags and kind */
	u64 ip; /* where the thread is; at a uprobe, the return address */
	u64 sp;
	u64 entry_sp; /* the stack pointer on entry to the probed function */
	u64 bp;
	u64 tstate; /* the thread state whose Python frames are read */
	u64 text; /* the address of the capture's text, or 0 */
	u64 hash; /* a hash of the Python frames that were last read */
	u64 outer_frame; /* the outermost Python frame that was read */
	u64 outer_code; /* that frame's code object */
	u64 frame[FRAME_COPY_WORDS]; /* a copy of the Python frame that is being read */
	u32 arg; /* the event's `arg`; a capture reuses it as working space */
	s32 call; /* at a sleep, the number of the system call */
	u64 arguments[CALL_ARGUMENTS];
	u32 ns_tid; /* the thread whose stack is captured */
	u32 actions; /* bits of `enum action` in plan.h */
	u32 type;
};

/* A thread that we follow, in the `threads` map, by tid. */
struct thread {
	u32 pid;
	u32 tid;
	u32 ns_tid;
	u32 image;
	u64 pointer; /* the thread pointer */
	s64 ready_since; /* when it was preempted or stopped, until it has a CPU again; else 0 */
	s64 woken_at; /* when it was last woken, likewise */
	s64 last_on_cpu; /* when it last got a CPU, or the timer found it on one */
	u64 futex_lock; /* the lock of the futex wait that is under way, or 0 */
	u64 switch_number; /* the GIL's count of switches at this thread's last poll */
	u64 postponed_site; /* the last site whose capture was put off for a sample */
	s64 gil_sleep_since; /* when its present sleep for the GIL began; 0 for a poll in a window, or no sleep */
	u32 is_left_out; /* 1 if no WAIT has been sent for that sleep: see short_waits.h */
	u32 waited_long; /* set by a long sleep for the GIL, and cleared by the next short poll */
	u32 gil_waits; /* how many have been recorded */
	u32 summed_waits; /* how many have been summed since its last SUMMED */
	u32 summed_ns; /* and their time */
	u32 wait_kind; /* the kind of the wait that is under way, if that needs a WOKEN; else 0 */
	u32 waker; /* the tid of the thread that last woke it; 0 for a timer, a device or the network */
	u32 ready_flags; /* those of its next READY */
	u32 context_version; /* its thread state's context_ver at its last WAIT or RUNNING */
	u32 polls; /* how many polls in a row found that the GIL had not changed hands */
	u16 hits; /* This and the next are not yet in its process's totals. */
	u16 sleeps;
	u32 steps; /* counts its steps, to time the reading of its name */
	u32 next_name_step; /* the step at which its name is read next */
	u64 unbalanced_in; /* the token of the window in which it last released a lock that it was not seen to take */
	/* The rest is about the window that has this token. */
	u32 window;
	u64 last_gil; /* the address of the GIL that it used last */
	u64 tstate; /* its thread state, while it holds the GIL */
	u64 held_hash; /* the sum of its listed holds' hashes */
	u64 aside_hash; /* the same for those that are set aside */
	u64 site_hash; /* the sum of its listed holds' sites */
	u64 wanted_sp; /* the stack pointer on entry to the function whose result is awaited, or 0 */
	u64 next_sem; /* the semaphore that a Lock's or an RLock's acquire is about to try */
	u64 next_sem_field; /* the field of that object that points to the semaphore */
	u64 cond; /* the condition that it waits on, or 0 */
	u32 next_sem_kind;
	u32 next_sem_flags;
	u32 relocking; /* 1 if its condition wait has woken, and it is taking `wanted` back */
	u32 waits_for_gil; /* 1 if the WAIT for the GIL has been sent, so that further polls send none */
	u32 handovers; /* the target's `handovers` when the held set was last checked */
	u32 aside_holds; /* how many of its holds are set aside, at most */
	u32 once_holds; /* how many of its holds are of a pthread_once */
	u32 wanted_op; /* the `enum op` of the function whose result is awaited */
	s64 last_order; /* when it last asked for a lock while it held another */
	u64 cursor; /* the index of a loop over `held` */
	u64 initializer; /* the outermost one-time guard that it took with the GIL and still holds, or 0 */
	u64 frames_hash; /* of the free part of its Python stack, when it took that guard */
	struct hold wanted; /* its latest request */
	struct hold attempt; /* its latest request that may fail. The function that makes it may make others. */
	struct hold released; /* its latest hold to end, if it asked for another lock during that */
	struct step step;
	struct step sample; /* The timer has its own step, since it may interrupt any other probe. */
	struct order order; /* Its `gil`, `deep_since` and `depth` are always current. The rest is set when it is sent. */
	struct hold held[MAX_HELD]; /* This must follow `order`, so that one copy sends both. */
};

/* Why something was lost. tracer/sources/losses.py has the words for each. */
enum cause { CAUSE_RING = 0, CAUSE_MAP = 1, CAUSE_NESTING = 2, CAUSE_STACK = 3, CAUSE_JUMP = 4 };
#define CAUSES 5

/* The losses from one cause, in the `losses` map, by cause. */
struct loss {
	u64 count;
	s64 first; /* the time of the first loss that the recorder has not yet acknowledged */
	s64 last; /* the time of the latest loss */
};

/* The threads whose waits may be left out. It is the only entry of the `summed_threads` map: see short_waits.h. */
struct summed_threads {
	s64 next_check;
	u32 tids[MAX_SUMMED_THREADS]; /* indexed by tid % MAX_SUMMED_THREADS; 0 for a free place */
};

/* What the probes need to know of the kernel and the recorder. It is the only entry of the `settings` map. */
struct settings {
	/* Offsets in kernel structs, from the kernel's BTF. */
	u32 task_thread_pointer;
	u32 task_group_leader;
	u32 task_thread_pid;
	u32 task_signal;
	u32 task_exit_code;
	u32 task_mm;
	u32 task_state;
	u32 task_flags;
	u32 task_tid;
	u32 task_files;
	u32 files_table;
	u32 table_size;
	u32 table_files;
	u32 file_inode;
	u32 file_private;
	u32 inode_mode;
	u32 socket_sock;
	u32 sock_state;
	u32 signal_live;
	u32 signal_group_exit_code;
	u32 pid_level;
	u32 pid_numbers;
	/* These are 0 if the kernel lacks any of them. `cpu_` ones are offsets among a CPU's variables: see wakers.h. */
	u32 task_group_queue;
	u32 group_run_queue;
	u32 cpu_run_queue;
	u32 cpu_backlog_state;
	u32 cpu_backlog_node;
	u32 preempt_count; /* among a CPU's variables on x86-64, and in the task on arm64 */
	u32 hard_interrupt_bits; /* in that count */
	u32 ns_level; /* how deeply the recorder's PID namespace is nested; locate_recorder sets it */
	u32 iterated_pid; /* the process whose registers the task iterator writes */
	u64 ns; /* the kernel's address of the recorder's PID namespace; locate_recorder sets it */
	s64 clock_offset; /* how far the recorder's time namespace is ahead of the kernel's clock */
	u64 acknowledged[CAUSES]; /* for each cause, the count of losses that the recorder has read */
	/* New map entries are copied from these zeros, since they are too large to build on the BPF stack. */
	struct thread blank;
	struct process blank_process;
};
