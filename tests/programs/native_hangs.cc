// Two deadlocks of the GIL whose other holder must be read from glibc's own structures.
#include <mutex>
#include <pthread.h>
#include <unistd.h>

extern "C" {
void *PyEval_SaveThread();
void PyEval_RestoreThread(void *);
int PyGILState_Ensure();

static void *call_python(void *) {
    PyGILState_Ensure();
    return nullptr;
}

void join_with_gil() {
    pthread_t worker;
    pthread_create(&worker, nullptr, call_python, nullptr);
    pthread_join(worker, nullptr);
}

static volatile bool is_initializing;

void initialize_once() {
    static std::once_flag flag;
    std::call_once(flag, [] {
        void *state = PyEval_SaveThread();
        is_initializing = true;
        sleep(1);
        PyEval_RestoreThread(state);
    });
}

int has_begun() { return is_initializing; }
}
