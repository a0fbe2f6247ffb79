// A native library with locks and threads of its own make, which calls back into Python. See native.py.
#include <linux/futex.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <sys/syscall.h>
#include <unistd.h>

typedef void (*callback)(void);

// A cache under a lock that is made from a futex.
static atomic_int cache_word;

static void cache_lock(void) {
    while (atomic_exchange(&cache_word, 1))
        syscall(SYS_futex, &cache_word, FUTEX_WAIT_PRIVATE, 1, NULL);
}

static void cache_unlock(void) {
    atomic_store(&cache_word, 0);
    syscall(SYS_futex, &cache_word, FUTEX_WAKE_PRIVATE, 1);
}

void cache_refresh(callback load) {
    cache_lock();
    load();
    cache_unlock();
}

void cache_get(void) {
    cache_lock();
    cache_unlock();
}

// A table under a spin lock.
static atomic_flag table_busy = ATOMIC_FLAG_INIT;

void table_refresh(callback load) {
    while (atomic_flag_test_and_set(&table_busy)) {}
    load();
    atomic_flag_clear(&table_busy);
}

void table_get(void) {
    while (atomic_flag_test_and_set(&table_busy)) {}
    atomic_flag_clear(&table_busy);
}

// A pool of workers. pool_run() waits for its task's end, and pool_post() does not.
#define SLOTS 16
static pthread_mutex_t pool_mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t pool_has_work = PTHREAD_COND_INITIALIZER, pool_progress = PTHREAD_COND_INITIALIZER;
static struct { callback task; bool done; } slots[SLOTS];
static unsigned posted, taken;

static void *pool_worker(void *unused) {
    pthread_setname_np(pthread_self(), "engine-worker");
    pthread_mutex_lock(&pool_mutex);
    for (;;) {
        while (taken == posted)
            pthread_cond_wait(&pool_has_work, &pool_mutex);
        unsigned slot = taken++ % SLOTS;
        pthread_mutex_unlock(&pool_mutex);
        slots[slot].task();
        pthread_mutex_lock(&pool_mutex);
        slots[slot].done = true;
        pthread_cond_broadcast(&pool_progress);
    }
}

void pool_start(int workers) {
    static int started;
    for (pthread_t thread; started < workers; started++)
        pthread_create(&thread, NULL, pool_worker, NULL);
}

unsigned pool_post(callback task) {
    pthread_mutex_lock(&pool_mutex);
    unsigned slot = posted++ % SLOTS;
    slots[slot].task = task;
    slots[slot].done = false;
    pthread_cond_signal(&pool_has_work);
    pthread_mutex_unlock(&pool_mutex);
    return slot;
}

void pool_run(callback task) {
    unsigned slot = pool_post(task);
    pthread_mutex_lock(&pool_mutex);
    while (!slots[slot].done)
        pthread_cond_wait(&pool_progress, &pool_mutex);
    pthread_mutex_unlock(&pool_mutex);
}

// An exporter, whose thread is stopped before each fork and flushes as it ends.
static pthread_t exporter;
static atomic_bool exporting;

static void *exporter_loop(void *flush) {
    pthread_setname_np(pthread_self(), "exporter");
    while (exporting)
        usleep(10000);
    ((callback)flush)();
    return NULL;
}

void exporter_stop(void) {
    if (atomic_exchange(&exporting, false))
        pthread_join(exporter, NULL);
}

void exporter_start(callback flush) {
    static bool registered;
    if (!registered)
        registered = !pthread_atfork(exporter_stop, NULL, NULL);
    exporting = true;
    pthread_create(&exporter, NULL, exporter_loop, flush);
}

// A sum on a team of OpenMP threads.
long parallel_sum(int threads) {
    long sum = 0;
#pragma omp parallel for reduction(+ : sum) num_threads(threads)
    for (long n = 0; n < 100000; n++)
        sum += n;
    return sum;
}
