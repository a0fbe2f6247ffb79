/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Takes the library out of LD_PRELOAD for a program that could not load it, whose loader would print a warning.
 * That is one for another CPU, or one whose user or root folder puts the file out of reach.
 *
 * This runs in every program, also in a child of vfork. So it changes only its own stack.
 */
#pragma once

#include "real.h"
#include "state.h"

#define PRELOAD_VARIABLE "LD_PRELOAD="
#define LIBRARY_NAME "/libgilscope-"
#define SEPARATORS " :"

#if defined(GILSCOPE_x86_64)
#define OWN_MACHINE EM_X86_64
#else
#define OWN_MACHINE EM_AARCH64
#endif

enum { MAY_OVERRIDE_PERMISSIONS = 1, MAY_READ_ANYTHING = 2 }; /* CAP_DAC_OVERRIDE and CAP_DAC_READ_SEARCH */

static int is_ambient(int capability)
{
	return system_call(SYS_prctl, PR_CAP_AMBIENT, PR_CAP_AMBIENT_IS_SET, capability) == 1;
}

/* Reads the start of a file. Returns a negative error number if it can't be opened. */
static long read_header(const char *path, Elf64_Ehdr *header)
{
	long fd = system_call(SYS_openat, AT_FDCWD, path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);

	memset(header, 0, sizeof(*header));
	if (fd >= 0) {
		system_call(SYS_read, fd, header, sizeof(*header));
		system_call(SYS_close, fd);
	}
	return fd;
}

/* Returns whether the program at `path`, if that is given, could load the library whose path has this length. */
static int could_load(const char *path, const char *library, u64 length)
{
	char copy[length + 1];
	Elf64_Ehdr header;
	long result;

	memcpy(copy, library, length);
	copy[length] = 0;
	/* Unlike an open, this ignores capabilities. Only the ambient ones outlast an exec. */
	result = system_call(SYS_faccessat, AT_FDCWD, copy, R_OK);
	if (result == -ENOENT || result == -ENOTDIR ||
	    (result == -EACCES && !is_ambient(MAY_OVERRIDE_PERMISSIONS) && !is_ambient(MAY_READ_ANYTHING)))
		return 0;
	if (!path || read_header(path, &header) < 0 || memcmp(header.e_ident, ELFMAG, SELFMAG))
		return 1;
	return header.e_ident[EI_CLASS] == ELFCLASS64 && header.e_machine == OWN_MACHINE;
}

/* The library's entry in an environment, if that has to go. */
struct removal {
	u64 count; /* of the variables; 0 if nothing has to go */
	u64 index; /* of LD_PRELOAD */
	u64 size; /* of that variable */
	u64 start; /* of the entry in it */
	u64 length;
};

static struct removal find_removal(const char *path, char *const environment[])
{
	struct removal removal = {};
	const char *variable = 0, *entry;

	for (; environment && environment[removal.count]; removal.count++)
		if (!strncmp(environment[removal.count], PRELOAD_VARIABLE, strlen(PRELOAD_VARIABLE)))
			variable = environment[removal.index = removal.count];
	if (!variable || is_sandboxed || !(entry = strstr(variable, LIBRARY_NAME)))
		return (struct removal){};
	while (entry > variable + strlen(PRELOAD_VARIABLE) && !strchr(SEPARATORS, entry[-1]))
		entry--;
	removal.size = strlen(variable) + 1;
	removal.start = entry - variable;
	removal.length = strcspn(entry, SEPARATORS);
	return removal.length < PATH_MAX && !could_load(path, entry, removal.length) ? removal : (struct removal){};
}

/* Makes the environment without the library, in `copy` and `variable`. */
static char **remove_library(struct removal removal, char *const environment[], char **copy, char *variable)
{
	const char *old = environment[removal.index];
	u64 end = removal.start + removal.length;

	memcpy(variable, old, removal.start);
	memcpy(variable + removal.start, old + end, removal.size - end);
	memcpy(copy, environment, (removal.count + 1) * sizeof(*copy));
	copy[removal.index] = variable;
	return copy;
}

/* Gives `environment`, or a copy of it that suits the program at `path` and lasts until the caller returns. */
#define ENVIRONMENT_FOR(path, environment) \
	({ \
		struct removal removal = find_removal(path, environment); \
\
		!removal.count ? (char **)environment : \
				 remove_library(removal, environment, alloca((removal.count + 1) * sizeof(char *)), \
						alloca(removal.size)); \
	})

/* A bare name is looked for in PATH, so only the library's file is checked for it. */
#define IF_PATH(file) (strchr(file, '/') ? file : 0)

EXPORTED int execvpe(const char *file, char *const arguments[], char *const environment[])
{
	return REAL(execvpe)(file, arguments, ENVIRONMENT_FOR(IF_PATH(file), environment));
}

EXPORTED int execvp(const char *file, char *const arguments[])
{
	char **environment = ENVIRONMENT_FOR(IF_PATH(file), environ);

	return environment == environ ? REAL(execvp)(file, arguments) : REAL(execvpe)(file, arguments, environment);
}

#define SPAWN(name, program) \
	EXPORTED int name(pid_t *pid, const char *file, const posix_spawn_file_actions_t *actions, \
			  const posix_spawnattr_t *attributes, char *const arguments[], char *const environment[]) \
	{ \
		return REAL(name)(pid, file, actions, attributes, arguments, ENVIRONMENT_FOR(program, environment)); \
	}

SPAWN(posix_spawn, file)
SPAWN(posix_spawnp, IF_PATH(file))
