// Keeps the libraries that are linked into the agent from reaching the job. The linker sends their calls here (--wrap);
// the job's own calls are not affected.

#include "agent/isolation.h"

#include <unistd.h>

#include "agent/core/journal.h"

extern "C" {

int __real___cxa_atexit(void (*function)(void*), void* argument, void* library);

// No static object is destroyed, as the agent's threads and the job's callbacks run on during exit.
int __wrap___cxa_atexit(void (* /*function*/)(void*), void* /*argument*/, void* /*library*/) { return 0; }

// The job's GRPC_* settings are meant for its own gRPC, and reading the environment would race with its setenv.
char* __wrap_getenv(const char* /*name*/) { return nullptr; }
char* __wrap_secure_getenv(const char* /*name*/) { return nullptr; }

// gRPC aborts when it cannot get a thread or a descriptor. That ends the calling thread's work, not the job. No code
// that runs on the job's threads aborts.
[[noreturn]] void __wrap_abort() {
  ndtrace::journal.failed = true;
  ndtrace::journal.epoch = 0;
  while (true) pause();
}

// gRPC sizes its thread pools by these: 37 threads on a host with 128 cores.
unsigned __wrap_gpr_cpu_num_cores() { return 1; }
unsigned __wrap_gpr_cpu_current_cpu() { return 0; }

}  // extern "C"

namespace ndtrace {

// The last argument only tags the handler. With a null one, TSan would call the function without its argument.
void RunAtExit(void (*function)(void*), void* argument) { __real___cxa_atexit(function, argument, &journal); }

}  // namespace ndtrace
