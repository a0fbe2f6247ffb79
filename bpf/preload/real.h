/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Finds the functions that the wrappers stand in front of. REAL(name) is the one that a call was meant for. */
#pragma once

#include "system.h"

/* x86-64 has older versions of these functions too: see versions.map. */
#define CONDITION_VERSION "GLIBC_2.3.2"
#define SPAWN_VERSION "GLIBC_2.15"

/* These came with glibc 2.30, so the headers of the oldest that is supported lack them. */
int pthread_mutex_clocklock(pthread_mutex_t *, clockid_t, const struct timespec *);
int pthread_rwlock_clockrdlock(pthread_rwlock_t *, clockid_t, const struct timespec *);
int pthread_rwlock_clockwrlock(pthread_rwlock_t *, clockid_t, const struct timespec *);
int pthread_cond_clockwait(pthread_cond_t *, pthread_mutex_t *, clockid_t, const struct timespec *);
int sem_clockwait(sem_t *, clockid_t, const struct timespec *);

/* A program that uses musl may inherit LD_PRELOAD. It must be able to load this library, and musl lacks these. */
#pragma weak dlvsym
#pragma weak dladdr1
#pragma weak on_exit
__attribute__((weak)) int __register_atfork(void (*)(void), void (*)(void), void (*)(void), void *);

/* An allocator may call these first of all. */
#define MUTEX_FUNCTIONS(X) X(pthread_mutex_lock) X(pthread_mutex_trylock) X(pthread_mutex_unlock)
#define LOCK_FUNCTIONS(X) \
	X(pthread_mutex_timedlock) X(pthread_mutex_clocklock) X(pthread_mutex_init) X(pthread_mutex_destroy) \
	X(pthread_cond_signal) X(pthread_cond_wait) X(pthread_cond_timedwait) X(pthread_cond_clockwait) \
	X(pthread_rwlock_rdlock) X(pthread_rwlock_tryrdlock) X(pthread_rwlock_timedrdlock) X(pthread_rwlock_clockrdlock) \
	X(pthread_rwlock_wrlock) X(pthread_rwlock_trywrlock) X(pthread_rwlock_timedwrlock) X(pthread_rwlock_clockwrlock) \
	X(pthread_rwlock_unlock) X(pthread_rwlock_init) X(pthread_rwlock_destroy) X(pthread_once) \
	X(sem_wait) X(sem_trywait) X(sem_timedwait) X(sem_clockwait) X(sem_post) X(sem_init) X(sem_destroy)
#define C11_FUNCTIONS(X) \
	X(mtx_lock) X(mtx_trylock) X(mtx_timedlock) X(mtx_unlock) X(mtx_init) X(mtx_destroy) X(cnd_wait) \
	X(cnd_timedwait) X(call_once)
#define OTHER_FUNCTIONS(X) \
	X(pthread_create) X(pthread_join) X(pthread_exit) X(pause) X(fork) X(execv) X(execve) X(_exit) X(waitpid) \
	X(wait4) X(sigaction) X(signal) X(syscall) X(dlopen) X(dlmopen) X(dlclose) X(free) X(a64l) X(setrlimit) \
	X(setrlimit64) X(prlimit) X(prlimit64) X(mlockall) X(execvp) X(execvpe) X(posix_spawn) X(posix_spawnp)

static struct {
#define X(name) __typeof__(&name) name;
	MUTEX_FUNCTIONS(X) LOCK_FUNCTIONS(X) OTHER_FUNCTIONS(X) X(munmap) X(clock_gettime)
#undef X
	/* These came with glibc 2.28. A mtx_t is a mutex, a cnd_t is a condition, and a once_flag is a pthread_once_t. */
	int (*mtx_lock)(pthread_mutex_t *), (*mtx_trylock)(pthread_mutex_t *), (*mtx_unlock)(pthread_mutex_t *);
	int (*mtx_timedlock)(pthread_mutex_t *, const struct timespec *), (*mtx_init)(pthread_mutex_t *, int);
	int (*cnd_wait)(pthread_cond_t *, pthread_mutex_t *);
	int (*cnd_timedwait)(pthread_cond_t *, pthread_mutex_t *, const struct timespec *);
	void (*mtx_destroy)(pthread_mutex_t *), (*call_once)(pthread_once_t *, void (*)(void));
} real;

static THREAD_LOCAL int is_in_dlsym;

static int pretend_to_lock(pthread_mutex_t *mutex)
{
	return 0;
}

static int missing_function(void)
{
	return errno = ENOSYS;
}

static NOT_INLINED void *find_next(const char *name)
{
	int saved_errno = errno;
	void *found = 0;

	is_in_dlsym++;
#if defined(GILSCOPE_x86_64)
	if (dlvsym && !strncmp(name, "pthread_cond_", 13) && !strstr(name, "clock"))
		found = dlvsym(RTLD_NEXT, name, CONDITION_VERSION);
	if (dlvsym && !strncmp(name, "posix_spawn", 11))
		found = dlvsym(RTLD_NEXT, name, SPAWN_VERSION);
#endif
	found = found ?: dlsym(RTLD_NEXT, name);
	if (!found)
		dlerror(); /* so that the program doesn't find our error */
	is_in_dlsym--;
	errno = saved_errno;
	return found;
}

/*
 * Finds a function that was called before the library's constructor has run. Before glibc 2.34, a thread's first
 * dlsym allocates, and the allocator may lock a mutex. It is not in use yet, so those calls can do nothing.
 */
static NOT_INLINED void *find_real(const char *name, void **slot)
{
	if (slot < (void **)&real.pthread_mutex_timedlock) {
		if (is_in_dlsym)
			return pretend_to_lock;
#define X(name) void *found_##name = find_next(#name);
		MUTEX_FUNCTIONS(X)
#undef X
#define X(name) real.name = found_##name;
		MUTEX_FUNCTIONS(X)
#undef X
		return *slot;
	}
	return *slot = find_next(name) ?: (void *)missing_function;
}

#define REAL(name) (real.name ?: (__typeof__(real.name))find_real(#name, (void **)&real.name))

/* Finds them all, so that no later call needs dlsym, which takes the loader's lock. */
static void find_all_real(void)
{
#define X(name) (void)REAL(name);
	MUTEX_FUNCTIONS(X) LOCK_FUNCTIONS(X) C11_FUNCTIONS(X) OTHER_FUNCTIONS(X) X(munmap) X(clock_gettime)
#undef X
}
