#pragma once

#include <cstdint>
#include <cstring>
#include <filesystem>
#include <future>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "base/fd.h"

namespace ndtrace {

// A buffered file that takes its place only on Commit(). Until then whatever is at its path stays as it is.
class TraceFile {
 public:
  TraceFile() = default;
  TraceFile(const TraceFile&) = delete;
  TraceFile& operator=(const TraceFile&) = delete;
  ~TraceFile();

  absl::Status Open(const std::filesystem::path& path);

  // Room for `bytes`, to be filled from its beginning and then handed to Advance().
  char* Reserve(size_t bytes) {
    if (bytes > buffer_.size() - used_) MakeRoom(bytes);
    return buffer_.data() + used_;
  }
  void Advance(const char* end) { used_ = end - buffer_.data(); }
  void Append(std::string_view text) {
    std::memcpy(Reserve(text.size()), text.data(), text.size());
    used_ += text.size();
  }

  // For a library that writes the file by itself, in place of the above.
  std::string OpenedPath() const { return "/proc/self/fd/" + std::to_string(fd_.get()); }

  uint64_t size() const { return flushed_ + used_; }
  // The first failure to write, which shows a buffer later or on Commit(). Later writes are dropped.
  const absl::Status& status() const { return status_; }

  absl::Status Commit();

 private:
  // Hands the buffer to another thread to write, once that has written the one before.
  void MakeRoom(size_t bytes);
  absl::Status Write(std::string_view bytes) const;
  absl::Status Failure() const;

  std::filesystem::path path_;
  std::filesystem::path temporary_;
  bool named_ = false;  // Whether temporary_ exists.
  Fd fd_;
  std::vector<char> buffer_;
  std::vector<char> being_written_;
  size_t used_ = 0;
  uint64_t flushed_ = 0;
  absl::Status status_;
  std::future<absl::Status> writing_;  // Last, so that it is waited for first.
};

}  // namespace ndtrace
