#include "agent/core/journal.h"

#include <sys/prctl.h>
#include <unistd.h>

namespace ndtrace {

constinit Journal journal;

void RegisterThread(JobThread& thread, uint32_t epoch) {
  ThreadName note{.id = static_cast<uint32_t>(gettid())};
  prctl(PR_GET_NAME, note.name);
  thread.id = note.id;
  thread.autograd = IsAutogradThread(note.name);
  thread.announced_epoch = epoch;
  // Only an autograd thread's name changes how its kernels are read.
  if (epoch != 0 && !journal.threads.TryPush(note) && thread.autograd) journal.threads.CountDrop();
  if (epoch != 0) journal.recent_threads[journal.recent_thread_count++ % std::size(journal.recent_threads)] = note.id;
}

}  // namespace ndtrace
