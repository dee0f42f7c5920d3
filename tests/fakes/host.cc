// Preloaded, it makes the host seem to have 128 cores, and lets a job keep them all from the agent's threads.
#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <atomic>
#include <cstring>

namespace {

constexpr int kCores = 128;

std::atomic<bool> starving = false;
std::atomic<bool> caught = false;

}  // namespace

extern "C" {

long sysconf(int name) noexcept {
  static const auto real = reinterpret_cast<decltype(&sysconf)>(dlsym(RTLD_NEXT, __func__));
  return name == _SC_NPROCESSORS_CONF || name == _SC_NPROCESSORS_ONLN ? kCores : real(name);
}

int get_nprocs() noexcept { return kCores; }
int get_nprocs_conf() noexcept { return kCores; }

int sched_getaffinity(pid_t /*pid*/, size_t size, cpu_set_t* set) noexcept {
  CPU_ZERO_S(size, set);
  for (int core = 0; core < kCores; ++core) CPU_SET_S(core, size, set);
  return 0;
}

// Both of the agent's threads wait here between rounds, under one lock, so catching one of them stops both.
int pthread_cond_clockwait(pthread_cond_t* condition, pthread_mutex_t* mutex, clockid_t clock, const timespec* until) {
  static const auto real = reinterpret_cast<decltype(&pthread_cond_clockwait)>(dlsym(RTLD_NEXT, __func__));
  char name[16] = {};
  prctl(PR_GET_NAME, name);
  for (; starving && std::strstr(name, "ndtrace-") != nullptr; usleep(1000)) caught = true;
  return real(condition, mutex, clock, until);
}

const char* FakeStarveAgent() {
  caught = false;
  for (starving = true; !caught;) usleep(1000);
  return "";
}

const char* FakeFeedAgent() {
  starving = false;
  return "";
}

}  // extern "C"
