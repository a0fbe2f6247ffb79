// Uses what the preloaded library wraps in awkward ways, and prints each outcome. A test compares two runs.
#include <errno.h>
#include <pthread.h>
#include <semaphore.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <mutex>
#include <stdexcept>
#include <thread>

#define SHOW(call) \
    do { \
        errno = EDOM; \
        long result = (long)(call); \
        printf("%s = %ld, errno %d\n", #call, result, errno); \
    } while (0)

static const timespec past = {1, 0}, invalid = {1, -1};

static pthread_mutex_t *new_mutex(int type, int robustness = PTHREAD_MUTEX_STALLED) {
    pthread_mutexattr_t attributes;
    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_settype(&attributes, type);
    pthread_mutexattr_setrobust(&attributes, robustness);
    auto *mutex = new pthread_mutex_t;
    pthread_mutex_init(mutex, &attributes);
    return mutex;
}

static void results_and_errno() {
    for (int type : {PTHREAD_MUTEX_ERRORCHECK, PTHREAD_MUTEX_RECURSIVE}) {
        pthread_mutex_t *mutex = new_mutex(type);
        SHOW(pthread_mutex_unlock(mutex));
        SHOW(pthread_mutex_lock(mutex));
        SHOW(pthread_mutex_lock(mutex));
        SHOW(pthread_mutex_trylock(mutex));
        std::thread([=] { SHOW(pthread_mutex_timedlock(mutex, &past)); }).join();
        std::thread([=] { SHOW(pthread_mutex_timedlock(mutex, &invalid)); }).join();
        SHOW(pthread_mutex_destroy(mutex));
        while (!pthread_mutex_unlock(mutex)) {}
    }
    pthread_mutex_t *robust = new_mutex(PTHREAD_MUTEX_NORMAL, PTHREAD_MUTEX_ROBUST);
    std::thread(pthread_mutex_lock, robust).join();
    SHOW(pthread_mutex_lock(robust));
    SHOW(pthread_mutex_unlock(robust));
    SHOW(pthread_mutex_lock(robust));

    static pthread_rwlock_t rwlock = PTHREAD_RWLOCK_INITIALIZER;
    SHOW(pthread_rwlock_wrlock(&rwlock));
    SHOW(pthread_rwlock_rdlock(&rwlock));
    SHOW(pthread_rwlock_timedwrlock(&rwlock, &past));
    SHOW(pthread_rwlock_unlock(&rwlock));

    sem_t semaphore;
    SHOW(sem_init(&semaphore, 0, 1));
    SHOW(sem_wait(&semaphore));
    SHOW(sem_trywait(&semaphore));
    SHOW(sem_timedwait(&semaphore, &past));
    SHOW(sem_timedwait(&semaphore, &invalid));

    int word = 0;
    char *const none[] = {nullptr};
    SHOW(syscall(SYS_futex, &word, 0, 1, 0));
    SHOW(syscall(SYS_futex, 8, 0, 1, 0));
    SHOW(munmap((void *)1, 1));
    SHOW(execv("/nowhere", none));
    SHOW(execv((char *)8, none));
    SHOW(waitpid(1, nullptr, 0));
    SHOW(pthread_join(pthread_self(), nullptr));
}

struct Farewell {
    const char *text;
    ~Farewell() { puts(text); }
};

static int throw_once() {
    static int calls;
    if (!calls++) throw std::runtime_error("first");
    return calls;
}

static void unwinding() {
    for (int attempt = 0; attempt < 2; attempt++) {
        try {
            static int value = throw_once();
            printf("static is %d\n", value);
        } catch (const std::exception &error) {
            puts(error.what());
        }
        try {
            static std::once_flag flag;
            std::call_once(flag, [=] { attempt ? (void)puts("once ran") : throw std::runtime_error("once threw"); });
        } catch (const std::exception &error) {
            puts(error.what());
        }
    }
    void *(*routines[])(void *) = {
        [](void *) -> void * { Farewell farewell{"left pthread_exit"}; pthread_exit((void *)5); },
        [](void *) -> void * {
            Farewell farewell{"left sem_wait"};
            sem_t never;
            sem_init(&never, 0, 0);
            return (void *)(long)sem_wait(&never);
        },
        [](void *) -> void * {
            Farewell farewell{"left pthread_cond_wait"};
            static pthread_cond_t never = PTHREAD_COND_INITIALIZER;
            static std::mutex mutex;
            for (std::lock_guard<std::mutex> hold(mutex);;) pthread_cond_wait(&never, mutex.native_handle());
        },
    };
    for (auto routine : routines) {
        pthread_t thread;
        void *value;
        pthread_create(&thread, nullptr, routine, nullptr);
        usleep(20000);
        pthread_cancel(thread);
        pthread_join(thread, &value);
        printf("thread gave %p\n", routine == routines[0] && value == PTHREAD_CANCELED ? (void *)5 : value);
    }
}

static sem_t ticks;
static sigjmp_buf back;
static volatile sig_atomic_t handled;

// Most signals land inside a wrapper, and every tenth handler jumps out of it.
static void signal_storm() {
    sem_t own;
    sem_init(&ticks, 0, 0);
    sem_init(&own, 0, 0);
    signal(SIGALRM, [](int) {
        if (handled == 2000) return;
        sem_post(&ticks);
        if ((handled = handled + 1) % 10 == 0) siglongjmp(back, 1);
    });
    itimerval often = {{0, 100}, {0, 100}}, never = {};
    if (!sigsetjmp(back, 1)) setitimer(ITIMER_REAL, &often, nullptr);
    while (handled < 2000) sem_post(&own), sem_trywait(&own);
    setitimer(ITIMER_REAL, &never, nullptr);
    int value;
    sem_getvalue(&ticks, &value);
    printf("%d signals posted\n", value);
}

// Each way of forking, while another thread is in and out of the wrappers.
static void forks() {
    std::atomic<bool> done{false};
    std::thread busy([&] { for (std::mutex mutex; !done;) mutex.lock(), mutex.unlock(); });
    int sum = 0, status;
    for (int round = 0; round < 30; round++) {
        pid_t child = round % 3 == 0 ? fork() : round % 3 == 1 ? syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0) : vfork();
        if (!child) {
            pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
            _exit(round + pthread_mutex_lock(&mutex) + pthread_mutex_unlock(&mutex));
        }
        waitpid(child, &status, 0);
        sum += status;
    }
    done = true;
    busy.join();
    printf("the children's statuses add up to %d\n", sum);
}

static void dispositions() {
    for (int number : {SIGSEGV, SIGABRT, SIGBUS, SIGILL, SIGFPE}) {
        struct sigaction action;
        sigaction(number, nullptr, &action);
        printf("signal %d has handler %p and flags %d\n", number, action.sa_handler, action.sa_flags);
    }
    signal(SIGSEGV, [](int) { siglongjmp(back, 1); });
    if (!sigsetjmp(back, 1)) *(volatile int *)8 = 0;
    puts("recovered from a fault");
    signal(SIGSEGV, SIG_DFL);
}

extern "C" void print_transcript() {
    results_and_errno();
    unwinding();
    signal_storm();
    forks();
    dispositions();
    fflush(stdout);
}
