#pragma once

#include <filesystem>
#include <functional>
#include <memory>

#include "absl/status/statusor.h"
#include "proto/control.pb.h"
#include "proto/snapshot.pb.h"

namespace grpc {
class Channel;
}

namespace ndtrace {

// What every command that talks to a daemon takes.
struct ControlOptions {
  std::filesystem::path runtime_dir;
  pb::JobSelector job;
  bool json = false;
};

// The calls of control.proto, to the local daemon. Each has a deadline.
class Client {
 public:
  static absl::StatusOr<Client> Connect(const std::filesystem::path& runtime_dir);

  absl::StatusOr<pb::JobsReply> Jobs(const pb::JobsRequest& request = {}) const;
  absl::StatusOr<pb::CheckReply> Check(const pb::JobsRequest& request) const;
  absl::StatusOr<pb::StatusReply> Status(const pb::JobSelector& job) const;
  absl::StatusOr<pb::StartReply> Start(const pb::StartRequest& request) const;
  absl::StatusOr<pb::StopReply> Stop(const pb::JobSelector& job) const;
  absl::StatusOr<pb::JobSnapshot> Snapshot(const pb::JobSelector& job) const;
  absl::Status Fetch(const pb::FetchRequest& request,
                     const std::function<absl::Status(const pb::FetchChunk&)>& take) const;

 private:
  std::shared_ptr<grpc::Channel> channel_;
};

}  // namespace ndtrace
