#pragma once

#include <atomic>
#include <cerrno>
#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "base/fd.h"

namespace ndtrace {

// A file that takes its place only on Commit(). Until then whatever is at its path stays as it is.
class TraceFile {
 public:
  TraceFile() = default;
  TraceFile(const TraceFile&) = delete;
  TraceFile& operator=(const TraceFile&) = delete;
  ~TraceFile();

  absl::Status Open(const std::filesystem::path& path);

  // These three are thread-safe. Grow() returns where that many bytes at the file's end are to be written.
  uint64_t Grow(size_t bytes) { return size_.fetch_add(bytes); }
  void Write(uint64_t offset, std::string_view bytes);
  void Append(std::string_view bytes) { Write(Grow(bytes.size()), bytes); }

  // For a library that writes the file by itself, in place of the above.
  std::string OpenedPath() const { return "/proc/self/fd/" + std::to_string(fd_.get()); }

  uint64_t size() const { return size_.load(std::memory_order_relaxed); }
  // After a failure to write, later writes are dropped.
  bool failed() const { return write_error_.load(std::memory_order_relaxed) != 0; }
  absl::Status status() const { return failed() ? Failure(write_error_) : absl::OkStatus(); }

  absl::Status Commit();

 private:
  absl::Status Failure(int error = errno) const;

  std::filesystem::path path_;
  std::filesystem::path temporary_;
  bool named_ = false;  // Whether temporary_ exists.
  Fd fd_;
  std::atomic<uint64_t> size_ = 0;
  std::atomic<int> write_error_ = 0;
};

}  // namespace ndtrace
