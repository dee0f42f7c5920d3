#pragma once

// The communicators whose creation the wrappers saw, by NCCL's handle. All of it runs on the job's threads, and takes
// no lock.

#include <atomic>
#include <cstdint>
#include <optional>

#include "agent/nccl/communicator.h"

namespace ndtrace::nccl {

class WrappedCommunicator {
 public:
  struct Origin {
    uint64_t hash = 0;  // Equal on all members.
    int most_ranks = 0;
    int rank = -1;    // -1 for one that has a parent, until NCCL has worked it out.
    int device = -1;  // -1 for the thread's.
    const WrappedCommunicator* parent = nullptr;
  };

  // Before NCCL's call, which will write the handle to `*output`: at once, at the group's end, or later on a thread of
  // its own. Null if memory is short, or past the limit on communicators.
  static WrappedCommunicator* Expect(const Origin& origin, void** output);
  // After that call. It reads `*output` if the handle is there for certain.
  void Returned(bool failed, bool has_handle);
  // After a group's end, when the handles of the communicators that were made in it are there.
  static void ReadExpectedHandles();

  // Null if the communicator's creation was not seen.
  static WrappedCommunicator* Find(void* handle);
  static void Forget(void* handle);

  // For the plugin's init, which NCCL calls on a thread of its own: the communicator that is being made on `device`.
  // `rank` is -1 if unknown. Nothing if there is none, and null if there are several.
  static std::optional<Communicator*> ClaimForPlugin(int device, int rank);

  Communicator& ledger() { return *ledger_; }
  const Origin& origin() const { return origin_; }
  // Whether this process has made a communicator from the same parent with that hash.
  bool HasChild(uint64_t hash) const;

  // Every member calls ncclCommSplit, so this count is the same on all.
  std::atomic<uint32_t> splits{0};
  // Known once the communicator is announced.
  std::atomic<int> rank{-1}, size{0};

 private:
  void Bind(void* handle);
  bool AwaitsPlugin(int device, int plugin_rank) const;
  // What `*output` holds now, or null. The caller's variable may be gone.
  void* ReadOutput() const;
  void StopExpecting();

  Origin origin_;
  Communicator* ledger_ = nullptr;
  WrappedCommunicator* older_ = nullptr;
  std::atomic<void**> output_{nullptr};  // Null once the handle is known.
  std::atomic<bool> in_call_{true};
  std::atomic<bool> awaits_plugin_{true};
  std::atomic<bool> confused_with_another_{false};
};

}  // namespace ndtrace::nccl
