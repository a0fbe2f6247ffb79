/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * The library that `--engine preload` puts into a job. __init__.py lists its files. This one starts it.
 */
#include "system.h"

#include "bindings.h"
#include "children.h"
#include "crashes.h"
#include "cxx.h"
#include "gil.h"
#include "images.h"
#include "libc.h"
#include "locks.h"
#include "python.h"
#include "threads.h"

#define MAX_MAIN_STACK_BYTES (8 << 20)
#define FILTERS_FIELD "\nSeccomp_filters:"

__attribute__((weak)) const char *Py_GetVersion(void);

/* A program built with AddressSanitizer would refuse to start, since its runtime is no longer the first library. */
EXPORTED const char *__asan_default_options(void)
{
	return "verify_asan_link_order=0";
}

/* Returns the recorder's memory, or 0 if it is out of reach. The variable has its id, a pid and a count of filters. */
static struct shared *attach(char *variable)
{
	static char status[16384];
	int id = strtol(variable, &variable, 10);
	char *filters;
	u64 size;

	process.recorder_pid = strtol(variable, &variable, 10);
	/* If the job has added a seccomp filter, any unusual system call could kill it. */
	read_file("/proc/self/status", status, sizeof(status));
	filters = strstr(status, FILTERS_FIELD);
	if (filters && atol(filters + strlen(FILTERS_FIELD)) != atol(variable))
		return 0;
	return attach_segment(id, &size);
}

/* If this module is the interpreter, notes where it is and returns 1. */
static int examine_module(struct dl_phdr_info *module, size_t size, void *python)
{
	struct span code = {}, data = {};

	modules.program_headers = modules.program_headers ?: (u64)module->dlpi_phdr;
	for (const Elf64_Phdr *each = module->dlpi_phdr; each < module->dlpi_phdr + module->dlpi_phnum; each++) {
		u64 start = module->dlpi_addr + each->p_vaddr;

		if (each->p_type == PT_LOAD && each->p_flags & PF_X) {
			code.start = code.start ?: start;
			code.size = start + each->p_memsz - code.start;
		}
		if (each->p_type == PT_LOAD && each->p_flags & PF_W && each->p_memsz > data.size)
			data = (struct span){ start, each->p_memsz };
	}
	if (!is_within(code, (u64)Py_GetVersion, 1))
		return 0;
	*(struct dl_phdr_info *)python = (struct dl_phdr_info){ module->dlpi_addr, 0, module->dlpi_phdr, module->dlpi_phnum };
	process.python_bias = module->dlpi_addr;
	process.python_code = code;
	process.python_data = data;
	return 1;
}

/* Returns whether the interpreter was found. tracer/sources/preload/descriptions.py repeats the fingerprint. */
static int find_interpreter(struct dl_phdr_info *python)
{
	static const char *const names[] = { "Py_GetVersion", "PyEval_EvalCode", "PyObject_GetAttr", "Py_FinalizeEx" };
	struct link_map *map;
	Dl_info module;

	if (!dl_iterate_phdr(examine_module, python) || !dladdr1(Py_GetVersion, &module, (void **)&map, RTLD_DL_LINKMAP))
		return 0;
	while (map->l_prev)
		map = map->l_prev;
	modules.first = (u64)map;
	for (int i = 0; i < sizeof(names) / sizeof(*names); i++)
		process.fingerprint = mix_hash(process.fingerprint, (u64)dlsym(RTLD_DEFAULT, names[i]) - process.python_bias);
	process.target.runtime = (u64)dlsym(RTLD_DEFAULT, "_PyRuntime");
	process.target.true_address = (u64)dlsym(RTLD_DEFAULT, "_Py_TrueStruct");
	dlerror();
	return process.target.runtime && process.target.true_address;
}

static u64 hash_auxiliary_vector(void)
{
	u64 words[128], hash = 0, count = read_file("/proc/self/auxv", words, sizeof(words)) / WORD_BYTES;

	for (u64 i = 0; i < count; i++)
		hash = mix_hash(hash, words[i]);
	return hash;
}

static struct span main_stack(void)
{
	u64 top = ENTRY_SP() + PAGE_BYTES / 8, size = MAX_MAIN_STACK_BYTES; /* The loader's frames take more than that. */
	struct rlimit limit;

	if (!getrlimit(RLIMIT_STACK, &limit) && limit.rlim_cur < size)
		size = limit.rlim_cur;
	return (struct span){ top - size / 2, size / 2 };
}

static void start(char *variable)
{
	struct dl_phdr_info python;
	struct unforked *memory;
	struct own_thread *me;

	if (!find_interpreter(&python) || !(process.shared = attach(variable)) || process.shared->stopped || !open_rings())
		return;
	process.seen_buckets = process.shared->seen_buckets;
	process.lock_buckets = process.shared->lock_buckets;
	process.pid = getpid();
	process.exec_hash = hash_auxiliary_vector();
	process.image = image_of(process.pid);
	memory = map_zeros(0, unforked_bytes());
	me = map_zeros(0, sizeof(*me));
	/* glibc allocates for any later key, which a signal handler can't afford. */
	if (!memory || !me || !empty_seen() || pthread_key_create(&process.thread_key, end_thread) ||
	    process.thread_key >= INLINE_TSS_KEYS)
		return;
	madvise(memory, unforked_bytes(), ADVICE_WIPE_ON_FORK);
	__register_atfork(before_fork, 0, after_fork_in_child, 0);
	on_exit(observe_exit, 0);
	hook_exports(&python);
	redirect_lookups();
	catch_crashes(1);

	memory->status = STATUS_CHANGING;
	store_release(unforked, memory);
	me->stack = main_stack();
	adopt_thread(me);
	send_note(&me->hit, WHAT_EXEC, 0, 0, getppid(), 0);
	report_new_modules();
	announce_thread(me);
	start_watching(me, 0);
}

__attribute__((constructor)) static void start_if_in_python(void)
{
	char *variable = getenv("GILSCOPE_PRELOAD");
	int saved_errno = errno;

	find_all_real();
	(void)GUARDS;
	if (variable && Py_GetVersion && __register_atfork)
		start(variable);
	errno = saved_errno;
}
