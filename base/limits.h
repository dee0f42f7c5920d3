#pragma once

#include <cstddef>
#include <cstdint>

namespace ndtrace {

// Input past these limits is refused, except that a long name is shortened and counted.
inline constexpr int kMaxRanks = 131'072;
inline constexpr size_t kMaxAgentMessageBytes = size_t{4} << 20;
inline constexpr size_t kMaxNameBytes = size_t{16} << 10;
inline constexpr int kMaxJsonDepth = 64;
inline constexpr uint64_t kMaxImportBytes = uint64_t{16} << 30;

// What one process may define.
inline constexpr size_t kMaxNameTableBytes = size_t{16} << 20;
inline constexpr size_t kMaxNames = size_t{1} << 18;
inline constexpr size_t kMaxCommunicators = 16'384;
inline constexpr size_t kMaxThreads = 4'096;
inline constexpr size_t kMaxDevices = 64;

}  // namespace ndtrace
