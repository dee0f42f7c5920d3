#pragma once

#include <filesystem>
#include <memory>

#include "absl/status/statusor.h"
#include "daemon/store/download.h"
#include "proto/control.pb.h"
#include "proto/snapshot.pb.h"

namespace grpc {
class Channel;
}

namespace ndtrace {

// The options of every command that talks to a daemon.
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
  absl::StatusOr<pb::HistoryReply> History(const pb::HistoryRequest& request) const;
  absl::StatusOr<pb::HealthReply> Health(const pb::HistoryRequest& request) const;
  absl::StatusOr<pb::CheckReply> Check(const pb::JobsRequest& request) const;
  absl::StatusOr<pb::StatusReply> Status(const pb::JobSelector& job) const;
  absl::StatusOr<pb::StartReply> Start(const pb::StartRequest& request) const;
  absl::StatusOr<pb::StopReply> Stop(const pb::JobSelector& job) const;
  absl::StatusOr<pb::JobSnapshot> Snapshot(const pb::JobSelector& job) const;
  // Shows its progress if stderr is a terminal.
  absl::Status Fetch(const pb::FetchRequest& request, Download& download) const;

 private:
  std::shared_ptr<grpc::Channel> channel_;
};

}  // namespace ndtrace
