#pragma once

// What the CLI and the daemon agree on beyond control.proto.

#include <cstdint>

namespace ndtrace {

inline constexpr uint32_t kMaxWindowSteps = 1'000'000'000;

// If all of these are 0, the daemon's default limit ends the recording.
struct RecordingLength {
  uint32_t skip_steps = 0;
  // At most one of these two is set. They count from the end of the skipped steps.
  uint32_t steps = 0;
  int64_t duration_ns = 0;

  bool in_steps() const { return skip_steps != 0 || steps != 0; }
};

// `ndtrace-cli run` starts a daemon of its own, with a socket as its input and output:
//
//   ndtraced internal-run RUNTIME_DIR CAPTURE LAUNCH SKIP_STEPS STEPS DURATION_NS
//
// The daemon writes three replies, each followed by a NUL except the last. The first is kPrivateDaemonReady, or else an
// error. It records until its input ends. The second is kPrivateDaemonRecorded if there was anything to record, or else
// empty. The third follows the digests: it is the part's serialised manifest, or empty after a failure.
inline constexpr char kPrivateDaemonCommand[] = "internal-run";
inline constexpr char kPrivateDaemonReady[] = "ready";
inline constexpr char kPrivateDaemonRecorded[] = "recorded";

}  // namespace ndtrace
