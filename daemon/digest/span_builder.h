#pragma once

#include <cstdint>
#include <deque>
#include <limits>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "daemon/digest/call_sampler.h"
#include "daemon/digest/digest.h"
#include "daemon/digest/period.h"
#include "daemon/store/process_reader.h"

namespace ndtrace {

// A communication kernel's ids, by which its operations are found.
struct KernelKey {
  uint32_t span;
  uint32_t correlation;
  uint64_t graph_node;
};

// Reduces one GPU's activities to spans and totals, in memory that grows only with the spans.
//
// Activities arrive in order of their start, which is the order in which time is shared out among them. They then wait
// in a window to be put in order of launch, which is the order in which they are gathered into spans.
class SpanBuilder {
 public:
  enum class Direction : uint8_t { kNeither, kToHost, kToDevice };

  struct Context {
    std::vector<Span::Kind> kinds;      // By name.
    std::vector<Direction> directions;  // Of copies, by name.
    std::vector<uint8_t> sampled;       // By name: whether such a kernel might turn out to communicate.
    ThreadRoles threads;
    std::vector<int64_t> range_edges_ns;  // Sorted. No span holds launches from both sides of one.
    std::vector<StackSample> samples;     // By time. Those of one instant begin with the main thread's.
  };

  explicit SpanBuilder(const Context& context)
      : context_(context), totals_(context.kinds.size()), samplers_(context.sampled.size()) {}

  void Add(const Work& work);

  // Fills the digest's spans and its head's totals. Names keep the process's ids.
  std::vector<KernelKey> Finish(Digest& digest);
  // Then, the indices of the samples that were taken while the GPU waited for their thread.
  const std::vector<uint32_t>& waited_samples() const { return waited_samples_; }

 private:
  static constexpr int64_t kNever = std::numeric_limits<int64_t>::min();

  struct Item {
    Work work;
    int64_t busy_ns = 0;
    int64_t idle_ns = 0;
    int64_t copy_ns = 0;
    uint32_t overlap = 0;  // For communication, an index into overlaps_.
    Span::Kind kind = Span::kCompute;
    uint8_t flags = 0;
  };
  // How compute covers a communication kernel, which is known only once all that starts before its end has been seen.
  struct Overlap {
    int64_t start_ns;
    int64_t own_from_ns;  // Before this, an earlier communication kernel has the time.
    int64_t end_ns;
    int64_t hidden_ns = 0;
    int64_t own_hidden_ns = 0;
    int64_t hidden_until_ns = kNever;
    uint32_t span = 0;

    void Cover(int64_t from_ns, int64_t to_ns);
  };
  struct OpenSpan {
    size_t index = 0;
    int64_t next_edge_ns = 0;
    int64_t graph_launch = 0;
    bool copied_to_host = false;
  };

  void AttributeTime(Item& item);
  void AttributeCopyTime(int64_t until_ns);
  bool FollowsPause(const Work& work);
  void BuildSpans(bool all);
  size_t MarkRepeats(size_t count, bool all);
  void AddToSpan(const Item& item);
  void NoteWaitForHost(uint32_t thread, int64_t from_ns, int64_t to_ns);
  Span& SpanFor(const Item& item);

  const Context& context_;
  pb::DigestHead head_;
  std::vector<pb::KernelTotal> totals_;
  std::vector<CallSampler> samplers_;

  int64_t any_until_ns_ = kNever;
  int64_t compute_until_ns_ = kNever;
  int64_t communication_until_ns_ = kNever;
  int64_t copies_counted_ns_ = kNever;
  size_t last_copy_ = 0;  // In window_.
  std::deque<Overlap> overlaps_;
  std::vector<uint32_t> running_;

  std::vector<Item> window_;
  bool saw_optimizer_ = false;
  RepeatingPattern pattern_;
  absl::flat_hash_map<uint32_t, OpenSpan> open_;           // By thread.
  absl::flat_hash_map<uint32_t, int64_t> last_launch_ns_;  // By thread.
  int64_t usual_launch_gap_ns_ = 0;
  bool in_autograd_ = false;
  std::vector<Span> spans_;
  std::vector<KernelKey> keys_;
  std::vector<uint32_t> waited_samples_;
};

}  // namespace ndtrace
