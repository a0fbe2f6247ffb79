/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * What the probes and the recorder share: the records in the rings, and the values in the maps.
 * tracer/abi.py reads this file, so keep to one field a line, and to plain numbers in defines.
 * tracefile/events.py and tracer/probes/ops.py say what the enums mean.
 */
#pragma once

#define MAX_HELD 48
#define MAX_FRAMES 256
#define MAX_NEW_CODES 64
#define MAX_PAGES 16
#define MAX_SECTIONS 4
#define PAGE 4096
#define TEXT_SIZE 504
#define SMALL_TABLE 1024
#define LARGE_TABLE 65536
#define REGISTERS 34

enum level { LEVEL_WAITS = 1, LEVEL_GIL = 2, LEVEL_LOCKS = 3 };

enum type {
	TYPE_ACQUIRE = 1, TYPE_RELEASE = 2, TYPE_WAIT = 3, TYPE_WOKEN = 4, TYPE_SAMPLE = 5, TYPE_ENSURE = 6,
	TYPE_ENSURE_RELEASE = 7, TYPE_THREAD_START = 8, TYPE_THREAD_EXIT = 9, TYPE_FORK = 10,
	TYPE_FINALIZE = 11, TYPE_TEARDOWN = 12, TYPE_SIGNAL = 13, TYPE_THROW = 14, TYPE_SUSPEND = 15,
	TYPE_RESUME = 16, TYPE_GIL_ENABLED = 17,
};

enum kind {
	KIND_NONE = 0, KIND_GIL = 1, KIND_MUTEX = 2, KIND_RWLOCK = 3, KIND_PY_LOCK = 4, KIND_PY_RLOCK = 5,
	KIND_PY_THREAD = 6, KIND_PY_MUTEX = 7, KIND_GUARD = 8, KIND_ONCE = 9, KIND_FUTEX = 10, KIND_IDLE = 11,
	KIND_WORLD = 12,
};

enum flag {
	FLAG_HOLDS_GIL = 1, FLAG_PENDING = 2, FLAG_SHARED = 4, FLAG_TRY = 8, FLAG_CONDITION = 16,
	FLAG_SIGNAL = 32, FLAG_TIMED_OUT = 64, FLAG_PROVEN = 128, FLAG_NO_THREAD_STATE = 256, FLAG_FATAL = 512,
	FLAG_VFORK = 1024,
};

enum teardown {
	TEARDOWN_ASKED = 1, TEARDOWN_ENSURE = 2, TEARDOWN_RELEASE = 3, TEARDOWN_ENDED = 4, TEARDOWN_PARKED = 5,
};

enum op {
	OP_RESULT = 1, OP_THREAD_EXIT = 2, OP_THROW = 3, OP_STOP_WORLD = 4, OP_START_WORLD = 5,
	OP_WARN_FORMAT = 6,
	OP_COND_SIGNAL = 10, OP_ENSURE = 11, OP_ENSURE_RELEASE = 12, OP_SUSPEND = 13, OP_RESUME = 14,
	OP_MUTEX_LOCK = 20, OP_MUTEX_UNLOCK = 21, OP_MUTEX_TRY = 22, OP_COND_WAIT = 23, OP_INIT = 24,
	OP_DESTROY = 25, OP_RW_READ = 26, OP_RW_WRITE = 27, OP_RW_TRY_READ = 28, OP_RW_TRY_WRITE = 29,
	OP_RW_UNLOCK = 30, OP_SEM_WAIT = 31, OP_SEM_TRY = 32, OP_SEM_TRIED = 33, OP_SEM_POST = 34,
	OP_GUARD_ACQUIRE = 35, OP_GUARD_RELEASE = 36, OP_ONCE = 37, OP_ONCE_DONE = 38,
	OP_LOCK_ACQUIRE = 40, OP_RLOCK_ACQUIRE = 41, OP_LOCK_RELEASE = 42, OP_RLOCK_RELEASE = 43,
	OP_RLOCK_RELEASE_ALL = 44, OP_LOCK_DEALLOC = 45, OP_RLOCK_DEALLOC = 46,
	OP_PYTHREAD_ACQUIRE = 50, OP_PYTHREAD_RELEASE = 51,
};

enum hint { HINT_NO_ARGUMENTS = 1, HINT_FASTCALL = 2, HINT_IN_ARGUMENT = 4, HINT_TIMEOUT = 8 };

/* A uprobe's cookie. The token must be the target's `attachment` or `window`, or the hit is ignored. */
struct cookie {
	u8 op;
	u8 hint;
	u8 pushed; /* in words */
	u8 stepped; /* 1 if the kernel single-steps the instruction */
	u32 token;
};

/* ---- The `events` ring ---- */

/* Ids are those of the recorder's PID namespace. An image is one program in one process, up to its exec. */
struct event {
	s64 time;
	u64 lock;
	u64 site;
	u32 tid;
	u32 image;
	u32 arg;
	u16 flags;
	u8 type;
	u8 kind;
};

/* ---- The `orders` ring: a request, then the locks that were held at it ---- */

struct hold {
	s64 since;
	u64 lock;
	u64 site;
	u32 birth;
	u16 flags;
	u8 kind;
	u8 recursive;
};

struct order {
	struct hold request;
	struct hold gil; /* its lock is 0 if the thread has no GIL */
	u32 tid;
	u32 image;
	u32 count;
	u32 depth;
};

/* ---- The `notes` ring: processes, threads and mappings, kept apart so that no flood delays them ---- */

enum what {
	WHAT_THREAD = 1, WHAT_THREAD_END = 2, WHAT_FORK = 3, WHAT_VFORK = 4, WHAT_EXEC = 5, WHAT_EXIT = 6,
	WHAT_MAPPING = 7, WHAT_CAPTURE = 8, WHAT_PAGE = 9, WHAT_CODE = 10, WHAT_TABLE = 11,
};

struct note {
	u32 what;
	u32 image;
	s64 time;
	u32 pid;
	u32 tid;
	u32 ns_tid;
	u32 arg; /* the image before a fork or an exec; the wait status at an exit */
	u64 address;
	u64 length;
	u64 offset;
	char name[16];
	char path[512];
};

/* ---- The `captures` ring: a stack's pages, its `capture`, then any code objects that are new ---- */

struct text {
	u32 width; /* bytes a character, as in a Python string */
	u32 size;
	u8 data[TEXT_SIZE];
};

struct code {
	u32 what;
	s32 first_line;
	u64 key;
	struct text name;
	struct text file;
};

/* Followed by a page of a stack, whose key is the site, or by a line table, whose key is the code's. */
struct blob {
	u32 what;
	u32 size;
	u64 key;
	s64 time;
};

struct frame {
	u64 code; /* a key, or 0 */
	u64 address;
	s32 instruction;
	u32 entry;
};

struct new_code {
	u64 address;
	u64 key;
};

struct capture {
	u32 what;
	u32 image;
	s64 time;
	u64 site; /* 0 if only the thread's name was wanted */
	u64 sp; /* 0 without native frames */
	u64 registers[REGISTERS];
	u64 sections[MAX_SECTIONS];
	u32 ns_tid;
	u32 futex_op;
	u32 futex_value;
	u16 depth;
	u8 type;
	u8 kind;
	u64 cut;
	struct text thread_name;
	struct text text;
	struct frame frames[MAX_FRAMES];
	u64 new_count; /* from here on, only the probes' working space */
	struct new_code new_codes[MAX_NEW_CODES];
};

/* ---- What the task iterator writes ---- */

struct task_registers {
	u64 tid;
	u64 registers[REGISTERS];
};

/* ---- Maps ---- */

/* tracer/cpython/layout.py describes these. */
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

#define LOW_SIGNALS 16 /* up to SIGTERM */

/* By pid: every process that we follow. Only the probes change one. */
struct process {
	u32 image;
	u32 unused;
	u64 hits; /* of uprobes, with a single-stepped one counted as STEPPED_WEIGHT */
	s64 signalled[LOW_SIGNALS]; /* when it was last sent each signal that it doesn't ignore */
};
#define STEPPED_WEIGHT 4

/* By image: those that run an interpreter. The recorder writes it, and a fork copies it. */
struct target {
	u64 runtime;
	u64 true_address;
	u64 text_start;
	u64 text_end;
	u64 tls_index; /* if not 0, tstate_slot counts from what __tls_get_addr returns for this */
	s32 tstate_slot;
	s32 pthread_offset;
	s32 tid_offset;
	u32 frame_size; /* the part of a frame that holds the fields in `layout` */
	u32 parking_lot; /* PyMutex exists */
	u32 level;
	u32 attachment; /* the token of the probes that are always on */
	u32 window; /* the token of those of `level`; 0 at LEVEL_WAITS */
	struct layout layout;
	/* The probes' own. */
	u32 handovers; /* counts the holds that were ended by a thread other than their holder */
	u64 finalizer; /* the pthread_t of the thread that runs Py_Finalize */
	s64 next_sample;
	s64 starved; /* when a waiter last found that a GIL had not moved for two switch intervals */
	u64 starved_gil;
};

struct lock_key {
	u64 address;
	u64 image;
};

/* Python locks and semaphores, which record no owner, and native locks whose birth was seen. */
struct lock {
	u64 object; /* the field of the Lock or RLock that points to this semaphore */
	u32 birth;
	u32 born_in; /* a window */
	u32 holder;
	u32 held_in; /* a window */
	u32 kind;
	u32 signal;
};

/* A site, a code object or an order that was sent. */
struct seen {
	u32 count;
	u32 tid; /* the only thread that made it, or 0 */
	u64 site; /* the latest of its variants */
};

/* What a hit has asked of finish(). It lives in a map, where the verifier doesn't track it. */
struct step {
	struct hold request;
	u64 ip;
	u64 sp;
	u64 entry_sp;
	u64 bp;
	u64 tstate;
	u64 text;
	u64 hash;
	u64 outer_frame;
	u64 outer_code;
	u64 frame[16];
	u32 arg;
	u32 futex_op;
	u32 futex_value;
	u32 ns_tid; /* whose stack is captured */
	u32 todo;
	u32 type;
};

/* By tid. All from `window` on is about the current window. */
struct thread {
	u32 pid;
	u32 tid;
	u32 ns_tid;
	u32 image;
	u64 pointer; /* the thread pointer */
	u64 opened; /* the path given to the last openat */
	u64 map_length; /* of the executable mmap under way */
	u64 map_offset;
	u64 futex_lock; /* of the WAIT that this system call's return ends */
	u64 switch_number;
	u64 yielded; /* the last site whose capture gave way to a sample */
	u32 futex_kind;
	u32 polls;
	u32 hits;
	u32 steps;
	u32 name_at; /* the step at which its name is read next */
	u32 window;
	u64 near_gil; /* the GIL that it used last */
	u64 tstate; /* while it has the GIL */
	u64 held_hash;
	u64 site_hash;
	u64 wanted_sp; /* on entry to the function whose result is awaited, or 0 */
	u64 intent; /* the semaphore that a Python-level acquire is about to try */
	u64 intent_object;
	u64 cond;
	u32 intent_kind;
	u32 intent_flags;
	u32 relocking; /* its condition wait has woken, and it is taking `wanted` back */
	u32 waits_for_gil;
	u32 handovers;
	u32 excess; /* holds beyond MAX_HELD */
	u32 onces;
	u32 wanted_op;
	u64 cursor; /* of a loop over `held` */
	struct hold wanted;
	struct step step;
	struct step sample; /* the timer's, which may interrupt any other probe */
	struct order order;
	struct hold held[MAX_HELD]; /* right after `order`, so that one copy sends both */
};

enum cause { CAUSE_RING = 0, CAUSE_MAP = 1, CAUSE_NESTING = 2, CAUSE_STACK = 3 };
#define CAUSES 4

/* By cause. `first` is the time of the first loss that the recorder has not yet acknowledged. */
struct loss {
	u64 count;
	s64 first;
	s64 last;
};

struct settings {
	/* Offsets in kernel structs, from the kernel's BTF. */
	u32 task_thread_pointer;
	u32 task_group_leader;
	u32 task_thread_pid;
	u32 task_signal;
	u32 task_exit_code;
	u32 task_mm;
	u32 signal_live;
	u32 signal_group_exit_code;
	u32 pid_level;
	u32 pid_numbers;
	/* The recorder's PID namespace, which locate_recorder fills in. */
	u32 ns_level;
	u32 iterated_pid;
	u64 ns;
	u64 acknowledged[CAUSES];
	/* Zeros to start from, which are too large for the BPF stack. */
	struct thread blank;
	struct process blank_process;
};
