#include "daemon/timeline/steps/forward_steps.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "base/hash.h"
#include "base/statistics.h"
#include "daemon/digest/period.h"

namespace ndtrace {
namespace {

constexpr size_t kMostCollectivesInLayer = 16;
// Passes must account for this share of the collectives.
constexpr double kLeastCoverage = 0.7;
// A prefill has at least this many times the tokens of a decode step.
constexpr uint64_t kPrefillFactor = 4;
// A graph of the whole model leaves only the sampling and such outside.
constexpr double kGraphShare = 0.8;

// The large collectives in order of launch. Entry i of the last two is about the work before collective i.
struct Collectives {
  std::vector<uint32_t> spans;
  std::vector<uint32_t> tokens;  // Without sizes.
  std::vector<uint64_t> signatures;
  std::vector<bool> copies_to_host;

  size_t size() const { return spans.size(); }
};

Collectives FindCollectives(const Digest& digest) {
  Collectives all;
  uint64_t eager_kernels = 0, graph_kernels = 0;
  bool copies_to_host = false;
  ForEachSpan(digest, 0, digest.spans.size(), [&](uint32_t index, std::span<const SpanOperation> operations) {
    const Span& span = digest.spans[index];
    (span.has(Span::kInGraph) ? graph_kernels : eager_kernels) += ComputeKernels(span);
    copies_to_host |= span.to_host_bytes > 0;
    if (!span.communicates() || (!operations.empty() && std::ranges::none_of(operations, &SpanOperation::large)))
      return;
    const SpanOperation operation = operations.empty() ? SpanOperation() : operations.front();
    const uint32_t sized = OperationToken(operation.communicator, operation.function, operation.peer, operation.bytes);
    all.spans.push_back(index);
    all.tokens.push_back(OperationToken(operation.communicator, operation.function, operation.peer, 0));
    all.signatures.push_back(MixBits(MixBits(MixBits(sized, eager_kernels), graph_kernels), copies_to_host));
    all.copies_to_host.push_back(copies_to_host);
    eager_kernels = graph_kernels = 0, copies_to_host = false;
  });
  return all;
}

// The collectives whose work is like neither that of the layer before nor that of the layer after.
std::vector<bool> FindBreaksInLayers(const std::vector<uint64_t>& signatures) {
  const size_t count = signatures.size();
  std::vector<bool> breaks(count);
  for (size_t layer = 1; layer <= kMostCollectivesInLayer && 2 * layer <= count; ++layer) {
    const auto repeats = [&](size_t i) { return i >= layer && i < count && signatures[i] == signatures[i - layer]; };
    size_t repeated = 0;
    for (size_t i = 0; i < count; ++i) repeated += repeats(i);
    if (2 * repeated < count) continue;
    for (size_t i = 0; i < count; ++i) breaks[i] = !repeats(i) && !repeats(i + layer);
    break;
  }
  return breaks;
}

// The first collective of each pass of `length` that begins and ends at a break and has the usual collectives.
std::vector<size_t> FindPassStarts(const Collectives& all, const std::vector<bool>& breaks, size_t length) {
  const auto is_break = [&](size_t i) { return i == 0 || i == all.size() || (i < all.size() && breaks[i]); };
  // A pass may have several breaks. The one to begin with is that which recurs most, and follows a copy to the host.
  std::map<uint64_t, std::pair<size_t, size_t>> rotations;  // Score and example.
  for (size_t i = 0, budget = 64 * all.size(); i + length <= all.size() && budget >= length; ++i) {
    if (!breaks[i] || !is_break(i + length)) continue;
    budget -= length;
    auto& [score, example] =
        rotations[std::accumulate(all.tokens.begin() + i, all.tokens.begin() + i + length, uint64_t{1}, MixBits)];
    score += 1 + all.copies_to_host[i], example = i;
  }
  std::pair<size_t, size_t> best;
  for (const auto& [tokens, rotation] : rotations) best = std::max(best, rotation);
  std::vector<size_t> starts;
  const auto usual = all.tokens.begin() + best.second;
  for (size_t i = 0; best.first > 0 && i + length <= all.size();) {
    const bool found = is_break(i) && is_break(i + length) && std::equal(usual, usual + length, all.tokens.begin() + i);
    if (found) starts.push_back(i);
    i += found ? length : 1;
  }
  return starts;
}

// The distances that may be a pass's, the shortest first. Sampling a token or reading a loss copies to the host, so
// where breaks have such copies, only those count.
std::vector<size_t> LikelyLengths(const Collectives& all, const std::vector<bool>& breaks) {
  std::vector<size_t> at, with_copies;
  for (size_t i = 0; i < all.size(); ++i) {
    if (breaks[i]) at.push_back(i);
    if (breaks[i] && all.copies_to_host[i]) with_copies.push_back(i);
  }
  const bool by_copies = with_copies.size() >= 3;
  if (by_copies) at = std::move(with_copies);
  std::map<size_t, size_t> counts;
  for (size_t i = 0; i < at.size(); ++i) {
    for (size_t j = i + 1; j < std::min(at.size(), i + (by_copies ? 3 : 5)); ++j) ++counts[at[j] - at[i]];
  }
  std::vector<size_t> lengths;
  for (const auto& [length, count] : counts) {
    if (length > 1 && 4 * length * count >= all.size()) lengths.push_back(length);
  }
  return lengths;
}

// Where one pass ends and the next begins, among spans `first` to `end`, which lie between two collectives.
uint32_t FindPassBoundary(const Digest& digest, uint32_t first, uint32_t end) {
  for (uint32_t span = end; span > first; --span) {
    if (digest.spans[span - 1].to_host_bytes > 0) return span;
  }
  uint32_t boundary = first;
  int64_t longest_ns = 0;
  for (uint32_t index = first + 1; index < end; ++index) {
    const Span& span = digest.spans[index];
    if (span.has(Span::kInGraph) && !digest.spans[index - 1].has(Span::kInGraph)) return index;
    if (span.idle_host_ns > longest_ns) boundary = index, longest_ns = span.idle_host_ns;
  }
  return boundary;
}

StepList StepsFromStarts(const Digest& digest, const Collectives& all, const std::vector<size_t>& starts,
                         size_t length) {
  const auto boundary = [&](size_t i) -> uint32_t {
    if (i == 0) return 0;
    const uint32_t first = all.spans[i - 1] + 1, end = i < all.size() ? all.spans[i] : digest.spans.size();
    const uint32_t found = FindPassBoundary(digest, first, end);
    return i == all.size() && found == first ? end : found;
  };
  StepList steps;
  for (const size_t start : starts) steps.push_back({boundary(start), boundary(start + length)});
  return steps;
}

}  // namespace

StepList StepsByForwardPasses(const Digest& digest, const StepList& repeats) {
  const Collectives all = FindCollectives(digest);
  size_t unit = std::max<size_t>(RepeatingPattern::Find(all.tokens).size(), 1);
  // Where the host never waits, the forward and backward half of a step would pass for two.
  if (!repeats.empty() && std::count(all.copies_to_host.begin(), all.copies_to_host.end(), true) < 3) {
    const auto from = [&](uint32_t span) { return std::ranges::lower_bound(all.spans, span); };
    unit = std::max<size_t>(unit, from(repeats.front().end_span) - from(repeats.front().first_span));
  }
  // A model of few layers has no breaks among them.
  for (const std::vector<bool>& breaks : {FindBreaksInLayers(all.signatures), all.copies_to_host}) {
    for (const size_t length : LikelyLengths(all, breaks)) {
      if (length % unit != 0) continue;
      const std::vector<size_t> starts = FindPassStarts(all, breaks, length);
      if (starts.size() >= 2 && Share(starts.size() * length, all.size()) >= kLeastCoverage) {
        return StepsFromStarts(digest, all, starts, length);
      }
    }
  }
  return {};
}

StepList WithServingKinds(const Digest& digest, StepList steps) {
  std::vector<bool> replayed;
  std::vector<uint64_t> sizes;  // In proportion to the tokens: the usual collective's bytes, or else thread blocks.
  for (const StepBounds::Step& step : steps) {
    const auto sum = [&](auto field) { return SumOverSpans(digest, step.first_span, step.end_span, field); };
    const uint64_t in_graph = sum([](const Span& span) { return span.has(Span::kInGraph) ? span.kernels : 0; });
    replayed.push_back(Share(in_graph, sum(&Span::kernels)) >= kGraphShare);
    std::vector<uint64_t> bytes;
    ForEachSpan(digest, step.first_span, step.end_span,
                [&](uint32_t /*span*/, std::span<const SpanOperation> operations) {
                  if (!operations.empty()) bytes.push_back(operations.front().bytes);
                });
    sizes.push_back(digest.operations.empty() ? sum(&Span::blocks) : Median(std::move(bytes)));
  }
  // The first step is left out of the evidence, since it may hold the job's set-up.
  std::vector<uint64_t> sorted(sizes.begin() + 1, sizes.end());
  std::ranges::sort(sorted);
  uint64_t least_prefill = 0;
  double widest = kPrefillFactor;
  for (size_t i = std::max<size_t>((sorted.size() + 1) / 2, 1); i < sorted.size(); ++i) {
    if (const double ratio = Share(sorted[i], sorted[i - 1]); ratio >= widest)
      least_prefill = sorted[i], widest = ratio;
  }
  const size_t replays = std::count(replayed.begin() + 1, replayed.end(), true);
  const bool by_graph = replays > 0 && replays < sorted.size();
  for (size_t i = 0; i < steps.size(); ++i) {
    const bool prefill = (by_graph && !replayed[i]) || (least_prefill > 0 && sizes[i] >= least_prefill);
    steps[i].kind = prefill ? StepKind::kPrefill : by_graph || least_prefill > 0 ? StepKind::kDecode : StepKind::kOther;
  }
  return steps;
}

}  // namespace ndtrace
