#pragma once

#include <filesystem>

#include "absl/status/statusor.h"
#include "base/fd.h"

namespace ndtrace {

inline constexpr char kDefaultRuntimeDir[] = "/run/ndtrace";

inline std::filesystem::path ControlSocket(const std::filesystem::path& runtime_dir) {
  return runtime_dir / "control.sock";
}
// In a folder of its own, which is the only one that jobs' containers mount.
inline std::filesystem::path AgentSocket(const std::filesystem::path& runtime_dir) {
  return runtime_dir / "agent" / "agent.sock";
}

// Both give a non-blocking socket that closes on exec. The path may be longer than sockaddr_un allows.
absl::StatusOr<Fd> ConnectUnix(const std::filesystem::path& path);
absl::StatusOr<Fd> ListenUnix(const std::filesystem::path& path);

}  // namespace ndtrace
