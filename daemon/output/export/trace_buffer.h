#pragma once

#include <cstdint>
#include <cstring>
#include <future>
#include <string_view>
#include <vector>

#include "daemon/output/export/trace_file.h"

namespace ndtrace {

// One thread's buffer before a file. What is added between two calls of Reserve() stays together in the file.
class TraceBuffer {
 public:
  explicit TraceBuffer(TraceFile& file) : file_(file) {}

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

  // Returns when all is written.
  void Flush();

  // Whether the file has failed, or would pass that size with what this holds.
  bool Passes(uint64_t max_bytes) const { return file_.size() + used_ > max_bytes || file_.failed(); }

 private:
  // Hands the buffer to another thread to write, once that has written the one before.
  void MakeRoom(size_t bytes);

  TraceFile& file_;
  std::vector<char> buffer_;
  std::vector<char> being_written_;
  size_t used_ = 0;
  std::future<void> writing_;  // Last, so that it is waited for first.
};

}  // namespace ndtrace
