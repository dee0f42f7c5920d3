#include "agent/core/journal.h"

#include <sys/prctl.h>
#include <unistd.h>

namespace ndtrace {

constinit Journal journal;

JobThread& ThisThread() {
  static constinit thread_local JobThread thread;
  const uint32_t epoch = journal.epoch.load(std::memory_order_relaxed);
  if (thread.id == 0 || (epoch != 0 && epoch != thread.announced_epoch)) [[unlikely]] {
    ThreadNote note{.id = static_cast<uint32_t>(gettid())};
    prctl(PR_GET_NAME, note.name);
    thread.id = note.id;
    thread.autograd = IsAutogradThread(note.name);
    thread.announced_epoch = epoch;
    if (epoch != 0) journal.threads.TryPush(note);
  }
  return thread;
}

}  // namespace ndtrace
