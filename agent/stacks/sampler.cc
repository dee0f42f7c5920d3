#include "agent/stacks/sampler.h"

#include <algorithm>
#include <chrono>

#include "absl/strings/str_cat.h"
#include "agent/core/journal.h"
#include "agent/stacks/all_threads.h"
#include "agent/stacks/call_sites.h"
#include "base/clock.h"
#include "base/limits.h"

namespace ndtrace::stacks {
namespace {

constexpr int64_t kSamplePeriodNs = 10 * kMillisecond;
// A sample that comes later than this, for lack of a core, does not stand for all the time before it.
constexpr int64_t kLongestSampleNs = 4 * kSamplePeriodNs;
constexpr int64_t kSendPeriodNs = 500 * kMillisecond;
// Both keep a message far below the daemon's limit.
constexpr size_t kRowsPerMessage = 16'384;
constexpr size_t kTableBytesPerMessage = size_t{512} << 10;
constexpr int kSampleTries = 2, kProofTries = 20;

bool Launches(uint32_t thread) {
  return std::ranges::any_of(journal.recent_threads, [&](const std::atomic<uint32_t>& id) { return id == thread; });
}

}  // namespace

void Sampler::Run() {
  uint32_t answered = 0;
  uint64_t prepared = 0;
  for (ControlState::State state = control_.Await({}, 0); !state.exiting;) {
    const pb::Directive& directive = state.directive;
    if (directive.stack_requests() != 0 && directive.stack_requests() != answered)
      Answer(answered = directive.stack_requests());
    const uint32_t epoch = journal.epoch;
    if (directive.recording() != 0 && std::exchange(prepared, directive.recording()) != directive.recording())
      Prepare(directive.level());
    if (epoch != 0 && python_.ok()) {
      const std::lock_guard lock(mutex_);
      if (Recording()) Sample(MonotonicNs());
    }
    const bool ticks = (directive.recording() != 0 || epoch != 0) && python_.ok();
    state = control_.Await(state, ticks ? kSamplePeriodNs : 60 * kSecond);
  }
}

// A program may load Python at any time.
const absl::StatusOr<OwnPython>& Sampler::FindPython() {
  if (absl::IsNotFound(python_.status())) python_ = FindOwnPython();
  return python_;
}

void Sampler::Prepare(pb::Level level) {
  call_sites.of_launches = level == pb::LEVEL_FULL;
  if (absl::IsNotFound(FindPython().status())) return;
  if (!python_.ok()) {
    const std::string problem(python_.status().message());
    return outbox_.EditProcess([&](pb::Process& process) { process.set_stacks_problem(problem); });
  }
  ProcessMemory memory(getpid());
  StackTable table;
  PythonReader reader(*python_, memory, table);
  const auto has_stack = [&](const PythonThread& thread) {
    return reader.StackOf(thread, kProofTries).value_or(0) != 0;
  };
  if (python_->this_thread_state && python_->is_finalizing && std::ranges::any_of(reader.Threads(), has_stack))
    call_sites.python = &*python_;
}

void Sampler::Answer(uint32_t request) {
  pb::ProcessStacks stacks = DescribeAllThreads(FindPython().ok() ? &*python_ : nullptr);
  stacks.set_request(request);
  if (!python_.ok() && !absl::IsNotFound(python_.status()))
    stacks.set_problem(absl::StrCat(python_.status().message()));
  outbox_.SendStacks(std::move(stacks));
}

void Sampler::Sample(int64_t now_ns) {
  if (!batch_) batch_.emplace(*python_, memory_), sent_ns_ = now_ns;
  const int64_t duration_ns = sampled_ns_ == 0 ? kSamplePeriodNs : std::min(now_ns - sampled_ns_, kLongestSampleNs);
  sampled_ns_ = now_ns;
  memory_.Refresh();
  std::vector<PythonThread> threads = batch_->reader.Threads();
  std::ranges::reverse(threads);  // The main thread comes first then.
  for (const PythonThread& thread : threads) {
    const uint32_t id = ThreadIdOf(thread.pthread, memory_);
    // A thread stays sampled however many short-lived ones come after it.
    if (id != 0 && launching_.size() < kMaxThreads && Launches(id)) launching_.insert(id);
    if (id != getpid() && !launching_.contains(id)) continue;
    const uint32_t stack = batch_->reader.StackOf(thread, kSampleTries).value_or(0);
    if (stack == 0) continue;
    const uint8_t kind = thread.collecting ? pb::STACK_GARBAGE_COLLECTION : pb::STACK_SAMPLE;
    batch_->stacks.rows.push_back({now_ns, duration_ns, id, stack, kind});
  }
  TakeCallSites();
  if (now_ns - sent_ns_ >= kSendPeriodNs || batch_->stacks.rows.size() >= kRowsPerMessage ||
      batch_->stacks.table.bytes() >= kTableBytesPerMessage) {
    Send();
  }
}

void Sampler::TakeCallSites() {
  // A site is written before its first use, so the uses are taken first.
  std::vector<CallSiteRings::Use> uses;
  call_sites.uses.Drain([&](const CallSiteRings::Use& use) {
    if (use.time_ns > flushed_ns_) uses.push_back(use);  // Otherwise it came too late for the recording before.
  });
  memory_.Refresh();
  Stacks& stacks = batch_->stacks;
  call_sites.sites.Drain([&](const CallSiteRings::Site& site) {
    const uint32_t stack = batch_->reader.Resolve({site.frames, site.depth}).value_or(0);
    sites_[site.id] = {stacks.table.Frames(stack), sampled_ns_, stack};
  });
  uint64_t unread = 0;
  for (const CallSiteRings::Use& use : uses) {
    Site& site = sites_[use.site];
    if (site.stack == 0) site.stack = stacks.table.Add(site.frames);
    unread += site.stack == 0;
    if (site.stack != 0)
      stacks.rows.push_back({use.time_ns, 0, use.thread, site.stack, static_cast<uint8_t>(use.kind), use.key});
  }
  outbox_.CountLost(pb::RECORD_STACK, "call_site_ring_full", call_sites.uses.TakeDropped());
  outbox_.CountLost(pb::RECORD_STACK, "code_freed", unread);
}

void Sampler::Send() {
  const std::span<const StackSample> rows = batch_->stacks.rows;
  for (size_t first = 0; first < rows.size(); first += kRowsPerMessage) {
    pb::Records records;
    *records.mutable_ledger()->mutable_stacks() =
        EncodeStacks(rows.subspan(first, std::min(kRowsPerMessage, rows.size() - first)), batch_->stacks.table);
    outbox_.Push(std::move(records));
  }
  batch_.reset();
  absl::erase_if(sites_, [&](const auto& each) { return sampled_ns_ - each.second.read_ns > 2 * kSiteLifeNs; });
  for (auto& [id, site] : sites_) site.stack = 0;
}

void Sampler::Flush() {
  const std::unique_lock lock(mutex_, std::chrono::system_clock::now() + std::chrono::nanoseconds(kSendPeriodNs));
  if (!lock.owns_lock()) return outbox_.NoteUncountedLoss(pb::RECORD_STACK);
  if (sampled_ns_ == 0) return;
  if (!batch_) batch_.emplace(*python_, memory_);
  TakeCallSites();
  Send();
  sites_.clear();
  launching_.clear();
  sampled_ns_ = 0;
  flushed_ns_ = MonotonicNs();
}

}  // namespace ndtrace::stacks
