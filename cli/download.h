#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <map>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "proto/control.pb.h"

namespace ndtrace {

// Makes ./ndtrace-<label, made safe>-<time>, which did not exist.
absl::StatusOr<std::filesystem::path> MakeCaptureFolder(const std::string& label);

// The recording that `folder` is a capture of; nothing if it holds no capture, and 0 if it is not of one recording.
absl::StatusOr<std::optional<uint64_t>> RecordingIn(const std::filesystem::path& folder);

// Writes the chunks of a fetch into a capture. A file takes its place only once it is whole, and a capture of another
// recording is left alone.
class Download {
 public:
  // With an empty folder, one is made and named after the job.
  explicit Download(std::filesystem::path folder) : folder_(std::move(folder)) {}
  ~Download();

  absl::Status Take(const pb::FetchChunk& chunk);
  absl::Status Finish();

  const std::filesystem::path& folder() const { return folder_; }
  // Parts that came without digests, and why.
  const std::map<std::filesystem::path, std::string>& undigested() const { return undigested_; }

 private:
  absl::Status BeginPart(const pb::PartHead& head);
  absl::Status BeginFile(const pb::FileHead& head);
  absl::Status Write(const std::string& data);

  std::filesystem::path folder_;
  std::filesystem::path part_;
  std::filesystem::path target_;
  std::filesystem::path temporary_;  // Empty between files.
  std::ofstream file_;
  uint64_t left_ = 0;
  uint64_t received_ = 0;
  bool progress_shown_ = false;
  std::map<std::filesystem::path, std::string> undigested_;
};

}  // namespace ndtrace
