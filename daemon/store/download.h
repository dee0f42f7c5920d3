#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "daemon/store/capture.h"
#include "proto/control.pb.h"

namespace ndtrace {

// Maps a problem to the hosts that have it.
using FailedHosts = std::map<std::string, std::vector<std::string>>;

// Makes ./ndtrace-<label, made safe>-<time>, which did not exist.
absl::StatusOr<std::filesystem::path> MakeCaptureFolder(const std::string& label);

// A rolling recording's manifest has a note that begins with this.
inline constexpr char kRollingNote[] = "This recording keeps only about the last ";

// Whether the capture is of a rolling recording that went on. Nothing can be added to it, as the window has moved.
bool IsSnapshot(const Capture& capture);

struct SavedRecording {
  uint64_t id = 0;  // 0 if the capture is not of one recording.
  bool lacks_hosts = false;
  bool snapshot = false;
};

// What `folder` is a capture of; nothing if it holds none.
absl::StatusOr<std::optional<SavedRecording>> RecordingIn(const std::filesystem::path& folder);

// Writes the chunks of a fetch into a capture. A file takes its place only once it is whole, and a capture of another
// recording is left alone.
class Download {
 public:
  // With an empty folder, one is made and named after the job.
  explicit Download(std::filesystem::path folder) : folder_(std::move(folder)) {}

  absl::Status Add(const pb::FetchChunk& chunk);
  // Fails unless every part that was begun has ended.
  absl::Status Finish() const;

  const std::filesystem::path& folder() const { return folder_; }
  // Parts that came without digests, and why.
  const std::map<std::filesystem::path, std::string>& undigested() const { return undigested_; }
  const FailedHosts& failed() const { return failed_; }
  uint64_t received_bytes() const { return received_; }

 private:
  // A host's part that is being received.
  struct Transfer {
    ~Transfer();

    pb::Manifest manifest;
    std::filesystem::path part;
    std::filesystem::path target;
    std::filesystem::path temporary;  // Empty between files.
    std::ofstream file;
    uint64_t left = 0;
  };

  absl::Status BeginPart(Transfer& transfer, const pb::PartHead& head);
  absl::Status BeginFile(Transfer& transfer, const pb::FileHead& head);
  absl::Status Write(Transfer& transfer, const std::string& data);

  std::filesystem::path folder_;
  std::map<uint32_t, Transfer> transfers_;  // By source.
  size_t begun_ = 0;
  FailedHosts failed_;
  uint64_t received_ = 0;
  std::map<std::filesystem::path, std::string> undigested_;
};

}  // namespace ndtrace
