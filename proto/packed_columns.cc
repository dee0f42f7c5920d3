#include "proto/packed_columns.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/wire_format_lite.h>

#include <bit>
#include <cstring>

#include "base/status.h"

namespace ndtrace {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr ptrdiff_t kWindowBytes = 64;

// One bit for each byte of a window, set where a varint ends.
uint64_t EndsOfVarints(const char* window) {
  uint64_t words[kWindowBytes / 8], ends = 0;
  std::memcpy(words, window, sizeof words);
#pragma GCC unroll 8
  for (int i = 0; i < std::ssize(words); ++i) ends |= (~words[i] & 0x8080808080808080) * 0x2040810204081 >> 56 << 8 * i;
  return ends;
}

// The value of the varint that these four bytes begin with, if it ends within them.
int32_t ShortValue(uint32_t four) {
  const uint32_t ends = ~four & 0x80808080;
  four &= ends ^ (ends - 1);
  four = (four & 0x007f007f) | (four & 0x7f007f00) >> 1;
  four = (four & 0x3fff) | (four >> 16) << 14;
  return static_cast<int32_t>((four >> 1) ^ -(four & 1));
}

}  // namespace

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

void PackedColumn::Reset(std::string_view bytes) {
  at_ = bytes.data(), end_ = at_ + bytes.size();
  empty_ = bytes.empty();
  if (empty_) std::ranges::fill(batch_, 0);
}

uint64_t PackedColumn::DecodeOne() {
  uint64_t bits = 0;
  for (int shift = 0; shift < 64 && at_ != end_; shift += 7) {
    const auto byte = static_cast<uint8_t>(*at_++);
    bits |= uint64_t{byte & 0x7fU} << shift;
    if (byte < 0x80) return (bits >> 1) ^ -(bits & 1);
  }
  overrun_ = true;
  return 0;
}

// Kinds, flags and small ids fill whole columns with these. Returns false, and takes nothing, if a longer one comes.
bool PackedColumn::DecodeOneByteOnes(size_t count) {
  if (end_ - at_ < count || *at_ & 0x80) return false;
  uint8_t bytes[kBatch]{};
  std::memcpy(bytes, at_, count);
  uint8_t all = 0;
  for (const uint8_t byte : bytes) all |= byte;
  if (all >= 0x80) return false;
  for (size_t i = 0; i < kBatch; ++i) batch_[i] = static_cast<int16_t>((bytes[i] >> 1) ^ -(bytes[i] & 1));
  at_ += count;
  return true;
}

// Lengths vary at random, so there is no branch on them: the ends in a window are found at once, and the values are
// then worked out side by side. It leaves a column's last bytes, and returns how many entries it decoded.
size_t PackedColumn::DecodeByWindows(size_t most) {
  const char* starts[kBatch + kWindowBytes + 1];
  uint32_t words[kBatch + kWindowBytes + kLanes];
  size_t count = 0;
  uint64_t long_ones = 0;
  for (starts[0] = at_; count < most && end_ - starts[count] >= kWindowBytes + 3;) {
    const char *const window = starts[count], *at = window;
    uint64_t ends = EndsOfVarints(window);
    if (ends == 0) break;
    long_ones |= ~ends & ~ends >> 1 & ~ends >> 2 & ~ends >> 3;
    for (; ends != 0; ends &= ends - 1) {
      std::memcpy(&words[count], at, sizeof(uint32_t));
      starts[++count] = at = window + 1 + static_cast<unsigned>(std::countr_zero(ends));
    }
  }
  count = std::min(count, most);
  std::fill_n(&words[count], kLanes, 0);
  for (size_t done = 0; done < count; done += kLanes) {
    for (size_t lane = 0; lane < kLanes; ++lane) batch_[done + lane] = ShortValue(words[done + lane]);
  }
  for (size_t i = 0; long_ones != 0 && i < count; ++i) {
    if ((~words[i] & 0x80808080) == 0) at_ = starts[i], batch_[i] = DecodeOne();
  }
  at_ = starts[count];
  return count;
}

void PackedColumn::DecodeBatch(size_t count, bool delta) {
  if (empty_) return;
  for (size_t i = DecodeOneByteOnes(count) ? count : DecodeByWindows(count); i < count; ++i) batch_[i] = DecodeOne();
  if (!delta) return;
  uint64_t sum = sum_;
  for (size_t i = 0; i < count; ++i) batch_[i] = sum += batch_[i];
  sum_ = sum;
}

}  // namespace ndtrace
