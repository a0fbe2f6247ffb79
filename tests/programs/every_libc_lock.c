/* Calls each of glibc's lock functions a prime number of times, on an object of its own for each.
 * It prints the objects' addresses, starts at a line on stdin, and prints another line when done. */
#define _GNU_SOURCE
#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

#define TIMES(n) for (int i = 0; i < (n); i++)

static pthread_mutex_t plain, inheriting, tried, busy, waited, reborn;
static pthread_rwlock_t shared, rw_tried;
static pthread_cond_t cond = PTHREAD_COND_INITIALIZER;
static sem_t posted, empty;
static pthread_once_t once[13];
static const struct timespec past;

static void nothing(void) {}

int main(void)
{
    pthread_mutexattr_t inherit;
    pthread_mutexattr_init(&inherit);
    pthread_mutexattr_setprotocol(&inherit, PTHREAD_PRIO_INHERIT); /* takes the path with the jump table */
    pthread_mutex_init(&inheriting, &inherit);
    sem_init(&posted, 0, 0);
    sem_init(&empty, 0, 0);
    pthread_mutex_lock(&busy);
    pthread_mutex_lock(&waited);

#define SHOW(name) printf(#name "=%p ", (void *)&name)
    SHOW(plain), SHOW(inheriting), SHOW(tried), SHOW(busy), SHOW(reborn), SHOW(shared), SHOW(rw_tried);
    SHOW(cond), SHOW(waited), SHOW(posted), SHOW(empty), SHOW(once);
    puts(""), fflush(stdout), getchar();

    TIMES(101) pthread_mutex_lock(&plain), pthread_mutex_unlock(&plain);
    TIMES(7) pthread_mutex_lock(&inheriting), pthread_mutex_unlock(&inheriting);
    TIMES(5) pthread_mutex_trylock(&inheriting), pthread_mutex_unlock(&inheriting);
    TIMES(11) pthread_mutex_trylock(&tried), pthread_mutex_unlock(&tried);
    TIMES(13) pthread_mutex_timedlock(&tried, &past), pthread_mutex_unlock(&tried);
    TIMES(17) pthread_mutex_trylock(&busy);
    TIMES(3) pthread_mutex_timedlock(&busy, &past);
    TIMES(19) pthread_mutex_init(&reborn, NULL), pthread_mutex_destroy(&reborn);
    TIMES(23) pthread_cond_timedwait(&cond, &waited, &past);
    TIMES(29) pthread_rwlock_rdlock(&shared), pthread_rwlock_unlock(&shared);
    TIMES(31) pthread_rwlock_wrlock(&shared), pthread_rwlock_unlock(&shared);
    TIMES(37) {
        pthread_rwlock_tryrdlock(&rw_tried), pthread_rwlock_timedrdlock(&rw_tried, &past);
        pthread_rwlock_trywrlock(&rw_tried);
        pthread_rwlock_unlock(&rw_tried), pthread_rwlock_unlock(&rw_tried);
        pthread_rwlock_timedwrlock(&rw_tried, &past), pthread_rwlock_unlock(&rw_tried);
    }
    TIMES(41) sem_post(&posted), sem_wait(&posted);
    TIMES(43) sem_post(&posted), sem_trywait(&posted);
    TIMES(47) sem_trywait(&empty), sem_timedwait(&empty, &past);
    TIMES(13 * 53) pthread_once(&once[i % 13], nothing);

    puts("done"), fflush(stdout), getchar();
    _exit(0);
}
