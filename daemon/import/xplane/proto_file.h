#pragma once

// Walks the Protobuf messages in a file of any size, through a small window. The first error is kept, and ends all
// walks.

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "base/fd.h"

namespace ndtrace::xplane {

// A message, a string or a packed list, as offsets in the file.
struct ProtoBytes {
  uint64_t begin = 0;
  uint64_t end = 0;

  uint64_t size() const { return end - begin; }
};

struct ProtoField {
  uint64_t number = 0;
  uint64_t value = 0;  // Of a varint; otherwise 0.
  ProtoBytes bytes;    // Of a length-delimited field; otherwise empty.
  bool delimited = false;
};

class ProtoFile {
 public:
  absl::Status Open(const std::filesystem::path& path);
  ProtoBytes whole() const { return {0, size_}; }

  // Takes the first field off `message`. Returns false at its end.
  bool Next(ProtoBytes& message, ProtoField& field);
  // The message's last field of that number, or an empty one.
  ProtoField Find(ProtoBytes message, uint64_t number);
  // At most its first `most` bytes.
  std::string Text(ProtoBytes bytes, size_t most);
  // Appends a repeated integer field, packed or not. Fails past kMaxRanks numbers.
  void AppendNumbers(const ProtoField& field, std::vector<int64_t>& numbers);

  const absl::Status& status() const { return status_; }
  void Fail(const absl::Status& status);

 private:
  uint8_t ByteAt(uint64_t offset) {
    if (offset - window_begin_ >= window_bytes_ && !Load(offset)) return 0;
    return window_[offset - window_begin_];
  }
  bool Load(uint64_t offset);
  uint64_t TakeVarint(ProtoBytes& bytes);
  void FailAtEnd(const ProtoBytes& message);

  Fd file_;
  uint64_t size_ = 0;
  std::vector<uint8_t> window_;
  uint64_t window_begin_ = 0;
  uint64_t window_bytes_ = 0;
  absl::Status status_;
};

// Calls `visit` with each field of the message.
void ForEachProtoField(ProtoFile& file, ProtoBytes message, const auto& visit) {
  for (ProtoField field; file.Next(message, field);) visit(field);
}

}  // namespace ndtrace::xplane
