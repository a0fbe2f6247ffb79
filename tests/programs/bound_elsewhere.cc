// Locks of each family, for a library that bound_elsewhere.py loads in ways that pass LD_PRELOAD by.
#include <condition_variable>
#include <mutex>
#include <threads.h>

std::mutex mutex_a, mutex_b;
mtx_t c11_a, c11_b;

struct Channel {
    std::mutex mutex;
    std::condition_variable filled;
    int items = 0;
    bool is_awaited = false;
} channels[2];

extern "C" {

void nest(int is_reversed) {
    {
        std::lock_guard<std::mutex> outer(is_reversed ? mutex_b : mutex_a), inner(is_reversed ? mutex_a : mutex_b);
    }
    mtx_lock(is_reversed ? &c11_b : &c11_a), mtx_lock(is_reversed ? &c11_a : &c11_b);
    mtx_unlock(&c11_a), mtx_unlock(&c11_b);
}

// Its initializer lets go of the GIL, and asks for it again under the guard.
int with_guard(int (*callback)()) {
    static int guard_that_drops = callback();
    return guard_that_drops;
}

// Correct, but its mutex is taken in this library, and taken back inside libstdc++.
void get(int index) {
    Channel &channel = channels[index];
    std::unique_lock<std::mutex> lock(channel.mutex);
    for (channel.is_awaited = true; !channel.items;)
        channel.filled.wait(lock);
    channel.items--, channel.is_awaited = false;
}

int put_if_awaited(int index) {
    Channel &channel = channels[index];
    std::lock_guard<std::mutex> lock(channel.mutex);
    if (!channel.is_awaited || channel.items)
        return 0;
    channel.items++, channel.filled.notify_one();
    return 1;
}

// A mutex that its caller has locked.
void unlock(pthread_mutex_t *mutex) { pthread_mutex_unlock(mutex); }
}
