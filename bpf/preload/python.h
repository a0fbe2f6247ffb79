/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Puts the library in front of some of the interpreter's functions. Preloading can't, since most builds have them
 * in the program itself, which comes first.
 *
 * - A method of Lock or RLock is replaced in its table. A build that has inlined it compares that address first.
 * - An exported function is replaced in the table of symbols, so that extensions are bound to the replacement.
 */
#pragma once

#include "frames.h"
#include "hits.h"
#include "state.h"
#include "symbols.h"

/* Words in a PyTypeObject, counted from its ob_size. */
#define TYPE_DEALLOC_WORD 4
#define TYPE_BASE_WORD 30

typedef u64 python_function(u64, u64, u64, u64, u64);

/* ---- The methods of Lock and RLock ---- */

static struct hook hooks[MAX_HOOKS]; /* with addresses in this process */
static void (*lock_deallocs[2])(void *); /* Lock's and RLock's */

static void dealloc_lock(void *lock)
{
	observe(CALL_OF(lock_deallocs[0]), OP_LOCK_DEALLOC, 0, lock, 0);
	lock_deallocs[0](lock);
}

static void dealloc_rlock(void *lock)
{
	observe(CALL_OF(lock_deallocs[1]), OP_RLOCK_DEALLOC, 0, lock, 0);
	lock_deallocs[1](lock);
}

/* Has the end of such locks reported. Each interpreter makes the types anew, so this is checked at each use. */
static __always_inline void watch_dealloc(u64 lock, int is_rlock)
{
	struct layout *layout = &process.target.layout;
	void *replacement = is_rlock ? dealloc_rlock : dealloc_lock, **words;

	for (u8 *type = *(u8 **)(lock + layout->object_type); type; type = words[TYPE_BASE_WORD]) {
		words = (void **)(type + layout->var_size);
		if (words[TYPE_DEALLOC_WORD] == lock_deallocs[is_rlock])
			words[TYPE_DEALLOC_WORD] = replacement;
		if (words[TYPE_DEALLOC_WORD] == replacement)
			return;
	}
}

/* Handles the call of a method, and returns whether its result has to be handled too. */
static NOT_INLINED int observe_method(struct call *call, struct hook *hook, u64 lock, u64 second, u64 third, u64 fourth)
{
	struct own_thread *me = enter(call, (void *)lock);
	int is_rlock = hook->op == OP_RLOCK_ACQUIRE;

	if (!me)
		return 0;
	me->registers[REG_ARG1] = second;
	me->registers[REG_ARG2] = third;
	me->registers[REG_ARG3] = fourth;
	handle_any(me, hook->op, hook->hint, lock);
	leave(me);
	if ((hook->op != OP_LOCK_ACQUIRE && !is_rlock) || !lock_deallocs[is_rlock])
		return 0;
	watch_dealloc(lock, is_rlock);
	return 1;
}

#define EACH_HOOK(X) X(0) X(1) X(2) X(3) X(4) X(5) X(6) X(7) X(8) X(9) X(10) X(11) X(12) X(13) X(14) X(15)
#define X(index) \
	static u64 method_##index(u64 lock, u64 second, u64 third, u64 fourth) \
	{ \
		python_function *function = (python_function *)hooks[index].function; \
		struct call *call = CALL_OF(function); \
\
		if (observe_method(call, &hooks[index], lock, second, third, fourth)) \
			return observe_result(call, function(lock, second, third, fourth, 0)); \
		return function(lock, second, third, fourth, 0); \
	}
EACH_HOOK(X)
#undef X

/* Replaces the methods that the recorder has listed. Synonyms get one replacement, so that they stay equal. */
static void hook_methods(struct interpreter *described)
{
#define X(index) method_##index,
	static void *const replacements[MAX_HOOKS] = { EACH_HOOK(X) };
#undef X
	u64 bias = process.python_bias;

	lock_deallocs[0] = described->lock_dealloc ? (void *)(bias + described->lock_dealloc) : 0;
	lock_deallocs[1] = described->rlock_dealloc ? (void *)(bias + described->rlock_dealloc) : 0;
	for (u32 i = 0; i < described->hook_count && i < MAX_HOOKS; i++) {
		struct hook *hook = &hooks[i], *first = hooks;

		*hook = described->hooks[i];
		hook->slot += bias;
		hook->function += bias;
		while (first->function != hook->function || first->op != hook->op || first->hint != hook->hint)
			first++;
		if (is_within(process.python_data, hook->slot, WORD_BYTES))
			__sync_bool_compare_and_swap((u64 *)hook->slot, hook->function, (u64)replacements[first - hooks]);
	}
}

/* ---- Exported functions ---- */

/* These two are no `enum op`. They tell when a thread of a free-threaded build leaves the interpreter, and returns. */
enum { OP_DETACH = 256, OP_ATTACH };

#define EACH_EXPORT(X) \
	X(PyGILState_Ensure, OP_ENSURE) X(PyGILState_Release, OP_ENSURE_RELEASE) \
	X(PyImport_Import, OP_IMPORT) X(PyImport_ImportModule, OP_IMPORT) X(PyImport_ImportModuleLevel, OP_IMPORT) \
	X(PyImport_ImportModuleLevelObject, OP_IMPORT) X(PyCapsule_Import, OP_IMPORT) \
	X(PyEval_SaveThread, OP_DETACH) X(PyEval_RestoreThread, OP_ATTACH) X(PyEval_AcquireThread, OP_ATTACH)

static NOT_INLINED void observe_export(struct call *call, u32 op)
{
	struct own_thread *me = self;

	if (process.target.free_threaded && op != OP_IMPORT && has_self(me))
		me->has_left_python = 0;
	if (op == OP_DETACH && (me = enter(call, 0))) {
		leave_python(me);
		leave(me);
	} else if (op < OP_DETACH) {
		observe(call, op, 0, 0, 0);
	}
}

#define X(name, op) \
	static python_function *real_##name; \
	static u64 export_##name(u64 a, u64 b, u64 c, u64 d, u64 e) \
	{ \
		observe_export(CALL_OF(real_##name), op); \
		return real_##name(a, b, c, d, e); \
	}
EACH_EXPORT(X)
#undef X

/* Makes an exported name mean `replacement` from now on. */
static void hook_export(module_info *python, const char *name, void *replacement, python_function **original)
{
	Elf64_Sym *symbol;
	Dl_info module;

	*original = dlsym(RTLD_DEFAULT, name);
	if (is_within(process.python_code, (u64)*original, 1) &&
	    dladdr1(*original, &module, (void **)&symbol, RTLD_DL_SYMENT) && symbol && !strcmp(module.dli_sname, name))
		redirect(python, symbol, (u64)replacement);
}

static void hook_exports(module_info *python)
{
	int is_free_threaded = dlsym(RTLD_DEFAULT, "_Py_DecRefShared") != 0;

#define X(name, op) \
	if ((int)op < OP_DETACH || is_free_threaded) \
		hook_export(python, #name, export_##name, &real_##name);
	EACH_EXPORT(X)
#undef X
	dlerror();
}
