#include "proto/packed_columns.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/wire_format_lite.h>

#include "base/status.h"

namespace ndtrace {

absl::Status ForEachField(std::string_view message, absl::FunctionRef<absl::Status(int, std::string_view)> visit) {
  using Wire = google::protobuf::internal::WireFormatLite;
  google::protobuf::io::CodedInputStream input(reinterpret_cast<const uint8_t*>(message.data()), message.size());
  while (input.CurrentPosition() < message.size()) {
    const uint32_t tag = input.ReadTag();
    const int number = Wire::GetTagFieldNumber(tag);
    const bool delimited = Wire::GetTagWireType(tag) == Wire::WIRETYPE_LENGTH_DELIMITED;
    int size = 0;
    if (number == 0 ||
        !(delimited ? input.ReadVarintSizeAsInt(&size) && input.Skip(size) : Wire::SkipField(&input, tag))) {
      return absl::DataLossError("a block cannot be parsed");
    }
    if (delimited) NDT_RETURN_IF_ERROR(visit(number, message.substr(input.CurrentPosition() - size, size)));
  }
  return absl::OkStatus();
}

size_t CountVarints(std::string_view bytes) {
  // Each ends with a byte whose top bit is clear. They are counted eight bytes at a time.
  constexpr uint64_t kOnes = 0x0101010101010101;
  size_t count = 0, done = 0;
  for (uint64_t word = 0; done + sizeof word <= bytes.size(); done += sizeof word) {
    std::memcpy(&word, bytes.data() + done, sizeof word);
    count += (~word >> 7 & kOnes) * kOnes >> 56;
  }
  return count + std::ranges::count_if(bytes.substr(done), [](char byte) { return static_cast<uint8_t>(byte) < 0x80; });
}

}  // namespace ndtrace
