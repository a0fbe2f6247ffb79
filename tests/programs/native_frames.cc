// Reaches one place by the way that its argument names, prints addresses there, and waits for input.
#include <alloca.h>
#include <dlfcn.h>
#include <execinfo.h>
#include <link.h>
#include <signal.h>
#include <time.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <mutex>
#include <thread>

#define APART __attribute__((noinline, noclone))
volatile int sink;

namespace shop {
std::mutex till;
struct { long coins[3]; std::mutex lock; } safe;

APART int wait_here() {
  void* frames[64];
  int count = backtrace(frames, 64);
  printf("%p %p %p", &till, &safe.lock, new std::mutex);
  for (int i = 1; i < count; i++) printf(" %p", frames[i]);
  puts("");
  fflush(stdout);
  char byte;
  return sink = read(0, &byte, 1);
}

__attribute__((always_inline)) inline void inlined() { sink = wait_here(); }

template <class T> APART void count(T depth) {
  if (depth) count(depth - 1);
  else inlined();  // the inlined call
  sink = 1;
}

APART void guarded() {
  std::lock_guard<std::mutex> hold(till);
  count(3L);  // the guarded call
}

APART void use(void* memory) { asm volatile("" : : "r"(memory) : "memory"); }

APART void with_alloca(int size) {
  use(alloca(size));
  guarded();
  sink = 2;
}

APART void realigned(int size, long, long, long, long, long, long on_stack) {
  alignas(64) char block[64];
  use(block);
  use(alloca(size));
  guarded();
  sink = on_stack;
}

[[noreturn]] APART void never_returns() {
  guarded();
  _exit(0);
}
APART void ends_in_a_call() { never_returns(); }

APART void busy() {
  timespec now;
  for (;;) clock_gettime(CLOCK_MONOTONIC, &now), use(alloca(sink & 1)), sink = strlen(ctime(&now.tv_sec));
}
}  // namespace shop

int main(int argc, char** argv) {
  auto is = [&](const char* way) { return !strcmp(argv[1], way); };
  if (is("plain")) shop::guarded();
  if (is("alloca")) shop::with_alloca(argc * 100);
  if (is("realigned")) shop::realigned(argc * 100, 1, 2, 3, 4, 5, argc);
  if (is("noreturn")) shop::ends_in_a_call();
  if (is("thread")) std::thread(shop::guarded).join();
  if (is("orphan")) std::thread([main = pthread_self()] { pthread_join(main, nullptr), shop::guarded(); }).detach(), pthread_exit(nullptr);
  if (is("signal")) signal(SIGUSR1, [](int) { shop::guarded(); sink = 3; }), raise(SIGUSR1);
  if (is("busy")) shop::guarded(), shop::busy();
  if (is("iterating")) dl_iterate_phdr([](dl_phdr_info*, size_t, void*) { return shop::wait_here(), 1; }, nullptr);
  if (is("loading")) shop::wait_here(), dlopen(argv[2], RTLD_NOW), shop::wait_here();
}
