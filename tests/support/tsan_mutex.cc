// Abseil's archives are not instrumented, so the thread sanitizer cannot see that absl::Mutex orders anything. In its
// build, the linker sends the calls here first (cmake/sanitizers.cmake). absl::Condition and reader locks are not
// covered.

#include <sanitizer/tsan_interface.h>

#include "absl/synchronization/mutex.h"

// Declares Real##name as the method with that mangled name, and begins the definition of its wrapper.
#define NDT_WRAP(result, name, mangled, ...)                             \
  result Real##name(__VA_ARGS__) asm("__real__ZN4absl7debian3" mangled); \
  result Wrap##name(__VA_ARGS__) asm("__wrap__ZN4absl7debian3" mangled); \
  result Wrap##name(__VA_ARGS__)

NDT_WRAP(void, Lock, "5Mutex4LockEv", absl::Mutex* mutex) {
  RealLock(mutex);
  __tsan_acquire(mutex);
}

NDT_WRAP(bool, TryLock, "5Mutex7TryLockEv", absl::Mutex* mutex) {
  const bool locked = RealTryLock(mutex);
  if (locked) __tsan_acquire(mutex);
  return locked;
}

NDT_WRAP(void, Unlock, "5Mutex6UnlockEv", absl::Mutex* mutex) {
  __tsan_release(mutex);
  RealUnlock(mutex);
}

NDT_WRAP(void, WaitForever, "7CondVar4WaitEPNS0_5MutexE", absl::CondVar* changed, absl::Mutex* mutex) {
  __tsan_release(mutex);
  RealWaitForever(changed, mutex);
  __tsan_acquire(mutex);
}

NDT_WRAP(bool, Wait, "7CondVar15WaitWithTimeoutEPNS0_5MutexENS0_8DurationE", absl::CondVar* changed, absl::Mutex* mutex,
         absl::Duration timeout) {
  __tsan_release(mutex);
  const bool timed_out = RealWait(changed, mutex, timeout);
  __tsan_acquire(mutex);
  return timed_out;
}
