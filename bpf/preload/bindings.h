/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Leads to the wrappers the lookups that pass this library by: those of a library that is loaded with RTLD_DEEPBIND,
 * and dlsym on glibc's own handle. They end in the tables of symbols of glibc and the C++ runtime, so it is there
 * that the names are redirected. No scope or order of search changes.
 *
 * What still can't be seen is reported, as an `enum bypass`.
 */
#pragma once

#include "c11.h"
#include "cxx.h"
#include "hits.h"
#include "real.h"
#include "symbols.h"
#include "threads.h"

#define GLIBC_MODULES 3 /* Before 2.34, libpthread and libdl have some of the functions. */
#define OLD_VERSION 0x8000 /* a bit in a symbol's version: it is not the default one */

static struct {
	module_info own;
	module_info glibc[GLIBC_MODULES];
	int has_redirected_locks;
	u64 first_modules; /* how many the program started with */
	u64 loads; /* the loader's count, when the modules were last searched for a C++ runtime */
} bindings;

static int is_glibc(const char *path)
{
	const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;

	return !strcmp(name, "libc.so.6") || !strcmp(name, "libpthread.so.0") || !strcmp(name, "libdl.so.2");
}

/* ---- glibc ---- */

static int is_in_glibc(void *function)
{
	for (int i = 0; i < GLIBC_MODULES; i++)
		if (segment_at(&bindings.glibc[i], PT_LOAD, (u64)function))
			return 1;
	return function == missing_function;
}

/*
 * Redirects a name that means `function` in glibc, and returns whether it could. If another library stands between
 * the wrapper and glibc, it can't: that library would get calls that were not for it, and might find the wrapper.
 */
static int redirect_in_glibc(const char *name, void *function, u64 wrapper)
{
	int is_done = is_in_glibc(function);

	for (module_info *module = bindings.glibc; is_done && module < bindings.glibc + GLIBC_MODULES; module++) {
		Elf64_Sym *symbols = dynamic_table(module, DT_SYMTAB), *symbol = 0;
		u16 *versions = dynamic_table(module, DT_VERSYM);

		while ((symbol = next_export(module, name, symbol)))
			if (module->dlpi_addr + symbol->st_value == (u64)function ||
			    (versions && !(versions[symbol - symbols] & OLD_VERSION)))
				is_done &= redirect(module, symbol, wrapper);
	}
	return is_done;
}

/* The address of a wrapper. Its bare name would mean the one of any library that was preloaded before this one. */
#define OWN(name) exported_address(&bindings.own, name)

static void redirect_glibc(void)
{
	int locks = 1;

#define X(name) locks &= is_in_glibc(real.name);
	MUTEX_FUNCTIONS(X) LOCK_FUNCTIONS(X) /* All are seen or none, so that each hold is seen to end. */
#undef X
#define X(name) \
	locks = locks && redirect_in_glibc(#name, real.name, OWN(#name)) && redirect_in_glibc("__" #name, real.name, OWN(#name));
	MUTEX_FUNCTIONS(X) LOCK_FUNCTIONS(X)
#undef X
#define X(name) locks = locks && redirect_in_glibc(#name, real.name, (u64)wrap_##name);
	C11_FUNCTIONS(X)
#undef X
#define X(name) redirect_in_glibc(#name, real.name, OWN(#name));
	OTHER_FUNCTIONS(X) /* munmap is not among them, since MPI libraries look it up to patch glibc's own code. */
#undef X
	bindings.has_redirected_locks = locks;
}

/* ---- The C++ runtime, which may come at any time ---- */

/* One pass over the loader's list of modules. */
struct pass {
	u64 first; /* the index of the first module to work on */
	u64 index;
	u64 loads;
	u64 old; /* the function whose users are to be bound to `new` */
	u64 new;
};

static int count_module(module_info *module, size_t size, void *argument)
{
	struct pass *pass = argument;

	pass->index++;
	pass->loads = module->dlpi_adds;
	return 0;
}

static int rebind_module(module_info *module, size_t size, void *argument)
{
	struct pass *pass = argument;

	if (pass->index++ >= pass->first && !rebind(module, pass->old, pass->new))
		report_bypass(BYPASS_BINDING);
	return 0;
}

/* If the module is a C++ runtime, redirects its guards, also for the modules that were loaded with it. */
static void redirect_guards(module_info *module, u64 first)
{
	static const char *const names[] = { "__cxa_guard_acquire", "__cxa_guard_release", "__cxa_guard_abort" };

	for (int i = 0; i < sizeof(names) / sizeof(*names); i++) {
		Elf64_Sym *symbol = next_export(module, names[i], 0);
		struct pass pass;

		if (!symbol)
			return;
		pass = (struct pass){ .first = first, .old = module->dlpi_addr + symbol->st_value, .new = OWN(names[i]) };
		if (pass.old == pass.new)
			return;
		if (!redirect(module, symbol, pass.new))
			report_bypass(BYPASS_BINDING);
		dl_iterate_phdr(rebind_module, &pass);
	}
}

static int examine_new_module(module_info *module, size_t size, void *argument)
{
	struct pass *pass = argument;

	if (pass->index++ >= pass->first)
		redirect_guards(module, pass->first);
	return 0;
}

/*
 * Each library calls this if it exists, for the sake of gprof. That is after the library and its dependencies have
 * been bound, before its constructors run, and under the loader's lock.
 */
EXPORTED void __gmon_start__(void)
{
	struct pass all = {};
	u64 added, later;

	if (!bindings.loads || is_sandboxed)
		return;
	dl_iterate_phdr(count_module, &all);
	added = all.loads - bindings.loads; /* Some may have gone again. The rest are last in the list. */
	later = all.index - bindings.first_modules;
	bindings.loads = all.loads;
	if (added)
		dl_iterate_phdr(examine_new_module, &(struct pass){ .first = all.index - (added < later ? added : later) });
}

/* ---- Starting ---- */

static int note_module(module_info *module, size_t size, void *count)
{
	module_info copy = { module->dlpi_addr, 0, module->dlpi_phdr, module->dlpi_phnum };

	if (segment_at(module, PT_LOAD, (u64)&bindings))
		bindings.own = copy;
	else if (is_glibc(module->dlpi_name) && *(int *)count < GLIBC_MODULES)
		bindings.glibc[(*(int *)count)++] = copy;
	return 0;
}

static int examine_first_module(module_info *module, size_t size, void *unused)
{
	if (segment_at(module, PT_LOAD, (u64)guards.acquire))
		redirect_guards(module, -1);
	bindings.first_modules++;
	bindings.loads = module->dlpi_adds;
	return 0;
}

static void redirect_lookups(void)
{
	dl_iterate_phdr(note_module, &(int){ 0 });
	redirect_glibc();
	dl_iterate_phdr(examine_first_module, 0);
}

/* ---- The loader searches by its caller's RUNPATH and namespace, so these two leave no frame of their own. ---- */

static NOT_INLINED void check_load(const char *path, int flags)
{
	if (path && !bindings.has_redirected_locks && (flags & RTLD_DEEPBIND || is_glibc(path)))
		report_bypass(BYPASS_BINDING);
}

EXPORTED void *dlopen(const char *path, int flags)
{
	if (unforked)
		check_load(path, flags);
	__attribute__((musttail)) return REAL(dlopen)(path, flags);
}

/* A new namespace has its own copy of glibc, and can't bind to this library. */
EXPORTED void *dlmopen(Lmid_t namespace, const char *path, int flags)
{
	if (unforked && namespace != LM_ID_BASE)
		report_bypass(BYPASS_NAMESPACE);
	else if (unforked)
		check_load(path, flags);
	__attribute__((musttail)) return REAL(dlmopen)(namespace, path, flags);
}
