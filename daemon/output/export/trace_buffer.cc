#include "daemon/output/export/trace_buffer.h"

#include <algorithm>
#include <utility>

namespace ndtrace {
namespace {

constexpr size_t kFileBufferBytes = size_t{1} << 20;

}  // namespace

void TraceBuffer::MakeRoom(size_t bytes) {
  if (writing_.valid()) writing_.get();
  if (used_ > 0) {
    buffer_.swap(being_written_);
    const std::string_view full(being_written_.data(), std::exchange(used_, 0));
    writing_ = std::async(std::launch::async, &TraceFile::Write, &file_, file_.Grow(full.size()), full);
  }
  buffer_.resize(std::max({buffer_.size(), bytes, kFileBufferBytes}));
}

void TraceBuffer::Flush() {
  if (writing_.valid()) writing_.get();
  file_.Append({buffer_.data(), std::exchange(used_, 0)});
}

}  // namespace ndtrace
