#include "daemon/digest/digest.h"

#include <algorithm>
#include <map>

#include "base/limits.h"
#include "daemon/digest/operation_join.h"
#include "daemon/digest/span_builder.h"
#include "daemon/store/kernel_kinds.h"

namespace ndtrace {
namespace {

SpanBuilder::Context MakeContext(const Definitions& definitions, const Ledger& ledger,
                                 const CommunicationNames& names) {
  SpanBuilder::Context context;
  for (const std::string& name : definitions.names()) {
    context.kinds.push_back(SpanKindOf(KindOfKernel(name, names)));
    context.sampled.push_back(context.kinds.back() == Span::kCompute && !IsKnownToCompute(name));
    using enum SpanBuilder::Direction;
    context.directions.push_back(name.starts_with("Memcpy DtoH")   ? kToHost
                                 : name.starts_with("Memcpy HtoD") ? kToDevice
                                                                   : kNeither);
  }
  context.threads = ledger.threads;
  // Records that were never stored have only their definitions.
  for (const auto& [id, name] : definitions.threads()) {
    if (!context.threads.Knows(id)) context.threads.Set(id, 0, IsAutogradThread(name));
  }
  for (const Range& range : ledger.ranges) {
    context.range_edges_ns.push_back(range.begin_ns);
    context.range_edges_ns.push_back(range.begin_ns + range.duration_ns);
  }
  std::ranges::sort(context.range_edges_ns);
  std::ranges::remove_copy_if(ledger.stacks.rows, std::back_inserter(context.samples), &StackSample::is_call_site);
  return context;
}

// `groups` has the group call of each communication span.
void AddStacks(const Stacks& stacks, std::vector<StackSample> rows, std::span<const uint32_t> waited_samples,
               std::span<const std::pair<uint32_t, uint32_t>> groups, Digest& digest) {
  constexpr size_t kRowsPerBlock = size_t{1} << 16;
  for (const uint32_t index : waited_samples) rows[index].gpu_waited_ns = rows[index].duration_ns;
  absl::flat_hash_map<uint32_t, const StackSample*> sites;
  for (const StackSample& row : stacks.rows) {
    if (row.kind == pb::STACK_OPERATION) sites[row.key] = &row;
  }
  for (const auto& [span, group] : groups) {
    if (const auto site = sites.find(group); site != sites.end()) rows.emplace_back(*site->second).key = span;
  }
  std::stable_sort(rows.begin(), rows.end(), [](const auto& a, const auto& b) { return a.time_ns < b.time_ns; });
  for (size_t first = 0; first < rows.size(); first += kRowsPerBlock) {
    const size_t count = std::min(kRowsPerBlock, rows.size() - first);
    digest.stacks.push_back(EncodeStacks(std::span(rows).subspan(first, count), stacks.table));
  }
}

// Keeps only the names that the digest refers to.
void RenumberNames(const Definitions& definitions, Digest& digest) {
  pb::Meta& meta = *digest.head.mutable_meta();
  meta.clear_names();
  meta.add_names("");
  std::vector<uint32_t> new_ids(definitions.names().size());
  const auto renumber = [&](uint32_t id) {
    if (id != 0 && new_ids[id] == 0) {
      new_ids[id] = meta.names_size();
      meta.add_names(definitions.name(id));
    }
    return new_ids[id];
  };
  for (pb::KernelTotal& total : *digest.head.mutable_kernel_totals()) total.set_name(renumber(total.name()));
  for (Span& span : digest.spans) span.name = renumber(span.name);
}

}  // namespace

std::vector<Digest> BuildDigests(const Definitions& definitions, const Ledger& ledger, const WorkSource& read_work,
                                 const CommunicationNames& names) {
  const SpanBuilder::Context context = MakeContext(definitions, ledger, names);
  std::map<uint32_t, SpanBuilder> builders;
  read_work([&](std::span<const Work> chunk) {
    auto builder = builders.end();
    for (const Work& work : chunk) {
      const uint32_t device = std::min<uint32_t>(work.device, kMaxDevices);
      if (builder == builders.end() || builder->first != device) builder = builders.try_emplace(device, context).first;
      builder->second.Add(work);
    }
  });
  if (builders.empty()) builders.try_emplace(0, context);

  std::vector<Digest> digests;
  for (auto& [device, builder] : builders) {
    Digest& digest = digests.emplace_back();
    const std::vector<KernelKey> kernels = builder.Finish(digest);
    digest.head.set_device(device);
    const auto groups = JoinOperations(ledger, definitions, kernels, digest);
    AddStacks(ledger.stacks, context.samples, builder.waited_samples(), groups, digest);
    for (const Range& range : ledger.ranges) digest.ranges.push_back({range});
    digest.range_names = ledger.range_names;

    pb::DigestHead& head = digest.head;
    head.mutable_communication_patterns()->Assign(names.patterns.begin(), names.patterns.end());
    definitions.CopyTo(*head.mutable_meta());
    RenumberNames(definitions, digest);
  }
  const auto has_kernels = [](const Digest& digest) { return digest.head.kernels() > 0; };
  if (std::ranges::any_of(digests, has_kernels)) {
    std::erase_if(digests, std::not_fn(has_kernels));
  } else {
    digests.resize(1);
  }
  return digests;
}

std::vector<Digest> BuildDigests(ProcessReader& reader, const CommunicationNames& names) {
  std::vector<Digest> digests = BuildDigests(
      reader.definitions(), reader.ReadLedger(), [&](const auto& consume) { reader.ReadWork(consume); }, names);
  for (Digest& digest : digests) {
    pb::DigestHead& head = digest.head;
    head.mutable_meta()->MergeFrom(reader.recording());
    head.mutable_stored()->Assign(reader.stored().begin(), reader.stored().end());
    head.mutable_warnings()->Assign(reader.warnings().begin(), reader.warnings().end());
    head.set_wild_activities(reader.wild_activities());
    head.set_clock_uncertainty_ns(reader.clock().uncertainty_ns());
  }
  return digests;
}

}  // namespace ndtrace
