// Loops that wait on the CPU, loops that compute, and a library's own threads.
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

static volatile int taken = 1;
static volatile double sum;
static int no_work, contended = 2;

void spin_bare(void) { while (__sync_lock_test_and_set(&taken, 1)) {} }
void spin_yielding(void) { while (taken) sched_yield(); }

void spin_pausing(void) {
    while (taken)
#ifdef __x86_64__
        __asm__ volatile("pause");
#else
        __asm__ volatile("yield");
#endif
}

void compute_integers(void) { while (taken) no_work = no_work * 3 + taken; }
void compute_floats(void) { while (taken) sum += 0.5; }

static void *sleep_on(void *word) {
    for (;;) syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, *(int *)word, 0, 0, 0);
    return 0;
}

void start_workers(void) {
    pthread_t thread;
    pthread_create(&thread, 0, sleep_on, &no_work);
    pthread_create(&thread, 0, sleep_on, &contended);
    sleep_on(&no_work);
}
