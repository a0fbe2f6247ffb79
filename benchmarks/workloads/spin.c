/* Takes an uncontended mutex COUNT times, with ROUNDS dependent multiplications in each hold. */
#include <pthread.h>

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

unsigned long spin(unsigned long count, unsigned long rounds)
{
	unsigned long state = 1;

	while (count--) {
		pthread_mutex_lock(&mutex);
		for (unsigned long i = 0; i < rounds; i++)
			state = state * 6364136223846793005UL + 1;
		pthread_mutex_unlock(&mutex);
	}
	return state;
}
