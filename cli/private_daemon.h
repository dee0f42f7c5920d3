#pragma once

#include <filesystem>
#include <optional>

#include "absl/status/statusor.h"
#include "base/fd.h"
#include "proto/capture.pb.h"
#include "proto/control.h"

namespace ndtrace {

// The ndtraced that `run` starts for its command alone; proto/control.h has the protocol. It inherits the caller's
// blocked signals, and is killed if the calling thread ends.
class PrivateDaemon {
 public:
  ~PrivateDaemon();

  // Returns once agents can connect. Fails with FailedPrecondition if ndtraced is not installed beside this program.
  absl::Status Start(const std::filesystem::path& runtime_dir, const std::filesystem::path& capture,
                     const RecordingLength& length);
  // Ends the recording, and returns whether there was one. It fails if the daemon has died or is stuck.
  absl::StatusOr<bool> Stop();
  // Waits for the digests of a stopped recording, and returns its manifest unless something failed.
  std::optional<pb::Manifest> AwaitManifest();
  // It gave no answer in time, as when its disk is frozen, and has been killed.
  bool stuck() const { return stuck_; }

 private:
  absl::StatusOr<std::string> ReadReply();

  pid_t pid_ = 0;
  Fd socket_;
  bool stuck_ = false;
};

}  // namespace ndtrace
