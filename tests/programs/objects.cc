// Objects with a mutex of their own, and one-time initializers that call Python. See objects.py.
#include <malloc.h>
#include <pthread.h>

#include <mutex>
#include <new>

using Hold = std::lock_guard<std::mutex>;

extern "C" {
int PyGILState_Ensure();
void PyGILState_Release(int);
void *PyImport_ImportModule(const char *);
void *PyObject_CallObject(void *, void *);
}

static void call_python() { PyGILState_Release(PyGILState_Ensure()); }

// A class's `size` is called with the GIL. Its `notify` is called without, and takes it.
#define METHODS(name)                                                                       \
    struct name {                                                                           \
        std::mutex mutex;                                                                   \
        int count = 0;                                                                      \
        __attribute__((noipa)) int size();                                                  \
        __attribute__((noipa)) void notify();                                               \
    };                                                                                      \
    int name::size() { Hold hold(mutex); return count; }                                    \
    void name::notify() { Hold hold(mutex); call_python(); }                                \
    extern "C" name *new_##name() { return new name; }                                      \
    extern "C" void construct_##name(void *block) { new (block) name; }                     \
    extern "C" void delete_##name(name *object) { delete object; }                          \
    extern "C" int size_of_##name(name *object) { return object->size(); }                  \
    extern "C" void notify_##name(name *object) { object->notify(); }

METHODS(Shared) METHODS(Twins) METHODS(Private) METHODS(Pooled) METHODS(Apple) METHODS(Pear)

// The same with plain functions, whose names tell nothing of a class.
#define FUNCTIONS(name)                                                                     \
    struct name {                                                                           \
        std::mutex mutex;                                                                   \
        int count = 0;                                                                      \
    };                                                                                      \
    extern "C" name *new_##name() { return new name; }                                      \
    extern "C" void construct_##name(void *block) { new (block) name; }                     \
    extern "C" void delete_##name(name *object) { delete object; }                          \
    extern "C" int size_of_##name(name *it) { Hold hold(it->mutex); return it->count; }     \
    extern "C" void notify_##name(name *it) { Hold hold(it->mutex); call_python(); }

FUNCTIONS(plain) FUNCTIONS(earlier) FUNCTIONS(later)

extern "C" {
// Replaces an object with another at the same address, which malloc's cache hands out again.
int remake(void *object, void (*destroy)(void *), void (*construct)(void *)) {
    size_t size = malloc_usable_size(object);  // Its block may be larger than was asked for.
    void *volatile block = malloc(size);
    free(block);
    block = malloc(size);  // This one surely comes from the cache, and so leaves room there.
    destroy(object);
    block = malloc(size);
    construct(block);
    return block == object;
}

// A wrapper, as C libraries have, under two locks with one cause.
pthread_mutex_t outer_lock, inner_lock;
__attribute__((noipa)) void drop_view() { call_python(); }
void commit() {
    pthread_mutex_lock(&outer_lock), pthread_mutex_lock(&inner_lock);
    drop_view();
    pthread_mutex_unlock(&inner_lock), pthread_mutex_unlock(&outer_lock);
}
void look_up() {
    pthread_mutex_lock(&outer_lock), pthread_mutex_unlock(&outer_lock);
    pthread_mutex_lock(&inner_lock), pthread_mutex_unlock(&inner_lock);
}

void guard_that_imports_os() { static void *volatile module = PyImport_ImportModule("os"); }
void guard_that_runs_python(void *function) { static void *volatile result = PyObject_CallObject(function, 0); }
void guard_that_runs_c(void *function) { static void *volatile result = PyObject_CallObject(function, 0); }
void once_that_runs_python(void *function) {
    static std::once_flag flag;
    std::call_once(flag, [=] { PyObject_CallObject(function, 0); });
}
}
