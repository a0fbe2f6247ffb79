// Native ways to be stuck, for stuck_natives.py. Each hold_* tells `held` once it has its lock.
#include <linux/futex.h>
#include <pthread.h>
#include <semaphore.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <condition_variable>
#include <future>
#include <mutex>

static pthread_mutex_t the_mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_rwlock_t the_rwlock = PTHREAD_RWLOCK_INITIALIZER;
static pthread_once_t the_once = PTHREAD_ONCE_INIT, another_once = PTHREAD_ONCE_INIT;
static sem_t held;
static int word;

static void stay() {
    sem_post(&held);
    for (;;) sleep(1000);
}

static inline __attribute__((always_inline)) int guarded() {
    static int value = (stay(), 1);
    return value;
}

extern "C" {
void prepare() { sem_init(&held, 0, 0); }
void until_held() { sem_wait(&held); }

void hold_mutex() { pthread_mutex_lock(&the_mutex), stay(); }
void want_mutex() { pthread_mutex_lock(&the_mutex); }
void hold_rwlock() { pthread_rwlock_wrlock(&the_rwlock), stay(); }
void want_read() { pthread_rwlock_rdlock(&the_rwlock); }
void want_write() { pthread_rwlock_wrlock(&the_rwlock); }
void hold_once() { pthread_once(&the_once, stay); }
void hold_another_once() { pthread_once(&another_once, stay); }
void want_once() { pthread_once(&the_once, stay); }
int hold_guard() { return guarded() + 1; }
int want_guard() { return guarded() + 2; }

void bare_futex() { syscall(SYS_futex, &word, FUTEX_WAIT_PRIVATE, 0, nullptr); }

void idle_condition() {
    std::mutex mutex;
    std::unique_lock<std::mutex> lock(mutex);
    std::condition_variable().wait(lock, [] { return false; });
}

void idle_future() {
    std::promise<void> promise;
    promise.get_future().wait();
}

void idle_join() {
    pthread_t thread;
    pthread_create(&thread, nullptr, [](void *) -> void * { return sleep(1000), nullptr; }, nullptr);
    pthread_join(thread, nullptr);
}
}
