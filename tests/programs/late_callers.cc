// Threads that use the GIL too late. ctypes.PyDLL calls these with the GIL held.
#include <Python.h>
#include <pthread.h>
#include <semaphore.h>

#include <initializer_list>

static sem_t arrived, go, done;
static PyGILState_STATE state;

static void wait_without_gil(sem_t *semaphore)
{
	Py_BEGIN_ALLOW_THREADS
	sem_wait(semaphore);
	Py_END_ALLOW_THREADS
}

struct Unlocked {
	PyThreadState *saved = PyEval_SaveThread();
	~Unlocked() { PyEval_RestoreThread(saved); } // noexcept, so pthread_exit from here aborts
};

static void *ensure_late(void *)
{
	sem_post(&arrived);
	sem_wait(&go);
	state = PyGILState_Ensure();
	PyGILState_Release(state);
	sem_post(&done);
	return nullptr;
}

static void *release_late(void *)
{
	state = PyGILState_Ensure();
	PyEval_SaveThread();
	sem_post(&arrived);
	sem_wait(&go);
	PyGILState_Release(state);
	sem_post(&done);
	return nullptr;
}

// A thread that is ended or parked can't say so, so this gives up after a while.
static void let_them_go()
{
	timespec limit;
	clock_gettime(CLOCK_REALTIME, &limit);
	limit.tv_sec += 1;
	sem_post(&go);
	sem_timedwait(&done, &limit);
}

extern "C" {
__attribute__((constructor)) void set_up()
{
	for (sem_t *semaphore : {&arrived, &go, &done})
		sem_init(semaphore, 0, 0);
}

void compute_unlocked()
{
	Unlocked unlocked;
	sem_post(&arrived);
	sem_wait(&go);
}

void start_native(int releases)
{
	pthread_t thread;
	pthread_create(&thread, nullptr, releases ? release_late : ensure_late, nullptr);
}

void wait_for_arrival() { wait_without_gil(&arrived); }

void go_now()
{
	Py_BEGIN_ALLOW_THREADS
	let_them_go();
	Py_END_ALLOW_THREADS
}

void go_after_finalization() { atexit(let_them_go); }
}
