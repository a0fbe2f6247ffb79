// Locks that a Python program takes by number, through ctypes: with the GIL (PyDLL) or without (CDLL).
#include <linux/futex.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <mutex>
#include <stdexcept>
#include <thread>

using Callback = void (*)();

#define MUTEXES(name) pthread_mutex_t name##_a, name##_b, name##_c;
#define RWLOCKS(name) pthread_rwlock_t name##_a, name##_b;
#define ONE_TIME(name)                                  \
    void guard_##name(Callback call) {                  \
        static volatile int value = (call(), 1);        \
        (void)value;                                    \
    }                                                   \
    pthread_once_t once_##name##_control;               \
    void once_##name(Callback call) { pthread_once(&once_##name##_control, call); }

extern "C" {
int PyGILState_Ensure();
void PyGILState_Release(int);
void *PyImport_ImportModule(const char *);

MUTEXES(plain) MUTEXES(ordered) MUTEXES(three) MUTEXES(tried) MUTEXES(timed) MUTEXES(holding)
MUTEXES(gated) MUTEXES(ungated) MUTEXES(kept) MUTEXES(dropped) MUTEXES(alone) MUTEXES(waited)
MUTEXES(rewaited) MUTEXES(gil) MUTEXES(thrown) MUTEXES(hung)
RWLOCKS(read) RWLOCKS(written)
pthread_mutex_t recursive_a = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP, recursive_b;
ONE_TIME(drops) ONE_TIME(keeps) ONE_TIME(imported) ONE_TIME(early)

// A finding is known by the functions that take its locks, so each scenario has its own.
#define LOCK_THEN(name)                                \
    void name(pthread_mutex_t *mutex, Callback call) { \
        pthread_mutex_lock(mutex);                     \
        call();                                        \
        pthread_mutex_unlock(mutex);                   \
    }
#define LOCK_BOTH(name)                                          \
    void name(pthread_mutex_t *first, pthread_mutex_t *second) { \
        pthread_mutex_lock(first);                               \
        pthread_mutex_lock(second);                              \
        pthread_mutex_unlock(second);                            \
        pthread_mutex_unlock(first);                             \
    }
LOCK_THEN(lock_then) LOCK_THEN(lock_privately) LOCK_THEN(lock_contended)
LOCK_BOTH(lock_both) LOCK_BOTH(lock_both_once) LOCK_BOTH(lock_both_often) LOCK_BOTH(lock_both_anew)

// A plan such as "+a ?b -b -a" has an operation and a lock in each step.
void follow(const char *plan, void **locks) {
    pthread_cond_t condition = PTHREAD_COND_INITIALIZER;
    timespec past = {1, 0};
    for (;; plan += 3) {
        auto mutex = static_cast<pthread_mutex_t *>(locks[plan[1] - 'a']);
        auto rwlock = static_cast<pthread_rwlock_t *>(locks[plan[1] - 'a']);
        switch (plan[0]) {
        case '+': pthread_mutex_lock(mutex); break;
        case '?': pthread_mutex_trylock(mutex); break;
        case '~': pthread_mutex_timedlock(mutex, &past); break;
        case '*': pthread_cond_timedwait(&condition, mutex, &past); break;
        case '-': pthread_mutex_unlock(mutex); break;
        case 'R': pthread_rwlock_rdlock(rwlock); break;
        case 'W': pthread_rwlock_wrlock(rwlock); break;
        case 'U': pthread_rwlock_unlock(rwlock); break;
        }
        if (!plan[2])
            return;
    }
}

void guard_that_imports() {
    static void *volatile module = PyImport_ImportModule("_symtable");
    (void)module;
}

// Calls back under the mutex, and keeps it until another thread sleeps on it.
void hold_until_contended(pthread_mutex_t *mutex, Callback call, int pipe) {
    pthread_mutex_lock(mutex);
    call();
    if (write(pipe, "", 1) == 1)
        while (__atomic_load_n(&mutex->__data.__lock, __ATOMIC_RELAXED) != 2)
            usleep(100);
    usleep(50000);
    pthread_mutex_unlock(mutex);
}

void join_sleeper(int microseconds) { std::thread(usleep, microseconds).join(); }

// As Rust's and absl's locks do.
void sleep_on_futex(int *word, long nanoseconds) {
    timespec limit = {0, nanoseconds};
    syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, *word, nanoseconds ? &limit : nullptr, 0, 0);
}

__attribute__((noinline)) void fail(int unlocked) {
    if (unlocked)
        throw std::out_of_range("without a lock");
    std::lock_guard<std::mutex> hold(*reinterpret_cast<std::mutex *>(&thrown_a));
    throw std::runtime_error("under a lock");
}

void fail_and_catch(int unlocked) {
    try {
        fail(unlocked);
    } catch (const std::exception &) {
    }
}

void exit_under_lock() {
    std::thread([] {
        std::lock_guard<std::mutex> hold(*reinterpret_cast<std::mutex *>(&thrown_b));
        pthread_exit(nullptr);
    }).join();
}

// A native thread that needs the GIL under a mutex, against a caller that keeps the GIL.
void race_native_thread(pthread_mutex_t *mutex) {
    int ends[2];
    char byte = 0;
    if (pipe(ends))
        return;
    std::thread([=] {
        pthread_setname_np(pthread_self(), "notifier");
        pthread_mutex_lock(mutex);
        if (write(ends[1], &byte, 1) == 1)
            PyGILState_Release(PyGILState_Ensure());
    }).detach();
    if (read(ends[0], &byte, 1) == 1)
        pthread_mutex_lock(mutex);
}

void join_native_thread() {
    std::thread([] {
        pthread_setname_np(pthread_self(), "notifier");
        PyGILState_Release(PyGILState_Ensure());
    }).join();
}

// Sleeps on the mutex, which another thread holds until the caller has waited for a while.
void wait_behind(pthread_mutex_t *mutex, int microseconds) {
    int ends[2];
    char byte = 0;
    if (pipe(ends))
        return;
    std::thread([=] {
        pthread_mutex_lock(mutex);
        if (write(ends[1], &byte, 1) == 1)
            while (__atomic_load_n(&mutex->__data.__lock, __ATOMIC_RELAXED) != 2)
                usleep(100);
        usleep(microseconds);
        pthread_mutex_unlock(mutex);
    }).detach();
    if (read(ends[0], &byte, 1) == 1)
        pthread_mutex_lock(mutex), pthread_mutex_unlock(mutex);
}

// Calls back below a frame that has a destructor to run.
void with_cleanup(Callback call) {
    struct Cleanup {
        ~Cleanup() { getppid(); }
    } cleanup;
    call();
}

void renew_in_child() {
    pthread_atfork(nullptr, nullptr, [] { pthread_mutex_init(&hung_b, nullptr); });
}
}
