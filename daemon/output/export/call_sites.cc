#include "daemon/output/export/call_sites.h"

#include "absl/strings/str_cat.h"
#include "base/text.h"

namespace ndtrace {

CallSiteIndex::CallSiteIndex(const Stacks& stacks, pb::StackKind kind) {
  for (const StackSample& row : stacks.rows) {
    if (row.kind != kind) continue;
    stacks_[row.key] = row.stack;
    if (!sites_.contains(row.stack)) sites_[row.stack] = Describe(stacks.table, row.stack);
  }
}

CallSiteIndex CallSiteIndex::OfLaunches(const Rank& rank, ProcessReader& reader) {
  // Only `--level full` has them, and that always has API calls. The ledger is not read otherwise.
  if (rank.accounts[pb::RECORD_STACK].stored == 0 || rank.accounts[pb::RECORD_API_CALL].stored == 0) return {};
  return {reader.ReadLedger().stacks, pb::STACK_LAUNCH};
}

CallSiteIndex::Site CallSiteIndex::Describe(const StackTable& table, uint32_t stack) {
  const std::vector<StackFrame> frames = table.Frames(stack);
  Site site{Printable(MostTellingFrame(frames).Describe())};
  for (const StackFrame& frame : frames)
    absl::StrAppend(&site.stack, site.stack.empty() ? "" : "\n", Printable(frame.Describe()));
  return site;
}

const CallSiteIndex::Site* CallSiteIndex::Find(uint32_t key) const {
  if (stacks_.empty()) return nullptr;
  const auto stack = stacks_.find(key);
  return stack != stacks_.end() ? &sites_.at(stack->second) : nullptr;
}

}  // namespace ndtrace
