#include <iostream>

#include "base/status.h"
#include "cli/commands.h"
#include "daemon/output/stacks_render.h"
#include "daemon/store/snapshot_file.h"

namespace ndtrace {
namespace {

absl::StatusOr<pb::JobSnapshot> SnapshotFor(const StacksOptions& options) {
  if (!options.capture.empty()) return ReadSnapshot(options.capture);
  NDT_ASSIGN_OR_RETURN(const Client client, Client::Connect(options.control.runtime_dir));
  return client.Snapshot(options.control.job);
}

}  // namespace

absl::Status RunStacks(const StacksOptions& options) {
  NDT_ASSIGN_OR_RETURN(const pb::JobSnapshot snapshot, SnapshotFor(options));
  NDT_ASSIGN_OR_RETURN(const FoldedStacks stacks, FoldStacks(snapshot, options.ranks));
  std::cout << (options.control.json ? RenderJson(stacks) : RenderText(stacks));
  return absl::OkStatus();
}

}  // namespace ndtrace
