#pragma once

// A call site is the Python stack of a thread at the moment of a call, so only that thread can take it. It copies two
// numbers a frame, and the agent's thread looks their names up later.

#include <atomic>
#include <cstdint>

#include "agent/core/ring.h"
#include "agent/stacks/frame_walk.h"
#include "agent/stacks/own_python.h"
#include "proto/stacks.pb.h"

namespace ndtrace::stacks {

// On a job's thread, while recording. It does nothing on a thread that Python does not know.
void RecordCallSite(pb::StackKind kind, uint32_t key);

// What the job's threads have written. Most calls come from a site that has just been seen, whose frames are not
// written again.
struct CallSiteRings {
  struct Use {
    int64_t time_ns;
    uint64_t site;
    uint32_t thread;
    uint32_t key;
    pb::StackKind kind;
  };
  struct Site {
    static constexpr size_t kMaxDepth = 64;

    uint64_t id;
    size_t depth;
    RawFrame frames[kMaxDepth];
  };

  // Null until the agent's thread has read a stack with it through the kernel, which proves its layout.
  std::atomic<const OwnPython*> python{nullptr};
  std::atomic<bool> of_launches{false};
  std::atomic<uint64_t> written_sites[1 << 13]{};
  Ring<Site, 1 << 11> sites;
  Ring<Use, 1 << 15> uses;
};

extern constinit CallSiteRings call_sites;

// A site gets a new id this often, since a code object's address can come to be another's.
inline constexpr int64_t kSiteLifeNs = int64_t{1} << 29;

}  // namespace ndtrace::stacks
