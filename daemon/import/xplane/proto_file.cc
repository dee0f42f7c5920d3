#include "daemon/import/xplane/proto_file.h"

#include <fcntl.h>

#include <algorithm>
#include <cerrno>

#include "absl/strings/str_cat.h"
#include "base/limits.h"

namespace ndtrace::xplane {
namespace {

constexpr size_t kWindowBytes = 64 << 10;

absl::Status CannotRead(int error) {
  return absl::UnavailableError(absl::StrCat("cannot be read: ", std::generic_category().message(error)));
}

}  // namespace

absl::Status ProtoFile::Open(const std::filesystem::path& path) {
  std::error_code error;
  size_ = std::filesystem::file_size(path, error);
  if (error) return absl::UnavailableError("is an XLA profile, which can only be read from a plain file");
  file_ = Fd(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  window_.resize(kWindowBytes);
  return file_.valid() ? absl::OkStatus() : CannotRead(errno);
}

void ProtoFile::Fail(const absl::Status& status) { status_.Update(status); }

void ProtoFile::FailAtEnd(const ProtoBytes& message) {
  Fail(absl::DataLossError(message.end == size_ ? "is cut off; copy it again"
                                                : absl::StrCat("is malformed near byte ", message.begin)));
}

bool ProtoFile::Load(uint64_t offset) {
  const ssize_t count = pread(file_.get(), window_.data(), window_.size(), offset);
  if (count <= 0) Fail(CannotRead(count == 0 ? EIO : errno));
  window_begin_ = offset;
  window_bytes_ = std::max<ssize_t>(count, 0);
  return count > 0;
}

uint64_t ProtoFile::TakeVarint(ProtoBytes& bytes) {
  uint64_t value = 0;
  for (int shift = 0; shift < 64 && bytes.begin < bytes.end; shift += 7) {
    const uint8_t byte = ByteAt(bytes.begin++);
    value |= uint64_t{byte & 0x7fU} << shift;
    if (byte < 0x80) return value;
  }
  FailAtEnd(bytes);
  return 0;
}

bool ProtoFile::Next(ProtoBytes& message, ProtoField& field) {
  constexpr int kVarint = 0, kFixed64 = 1, kDelimited = 2, kFixed32 = 5;
  if (message.begin >= message.end || !status_.ok()) return false;
  const uint64_t tag = TakeVarint(message);
  const int type = tag & 7;
  field = {.number = tag >> 3, .delimited = type == kDelimited};
  if (field.number == 0 || (type > kDelimited && type != kFixed32)) {
    Fail(absl::DataLossError(absl::StrCat("is malformed near byte ", message.begin)));
  } else if (type == kVarint) {
    field.value = TakeVarint(message);
  } else {
    const uint64_t size = type == kDelimited ? TakeVarint(message) : type == kFixed64 ? 8 : 4;
    if (size > message.size()) FailAtEnd(message);
    if (field.delimited) field.bytes = {message.begin, message.begin + size};
    message.begin += size;
  }
  return status_.ok();
}

ProtoField ProtoFile::Find(ProtoBytes message, uint64_t number) {
  ProtoField found;
  for (ProtoField field; Next(message, field);) {
    if (field.number == number) found = field;
  }
  return found;
}

std::string ProtoFile::Text(ProtoBytes bytes, size_t most) {
  std::string text(std::min<uint64_t>(bytes.size(), most), '\0');
  for (size_t i = 0; i < text.size() && status_.ok(); ++i) text[i] = static_cast<char>(ByteAt(bytes.begin + i));
  return text;
}

void ProtoFile::AppendNumbers(const ProtoField& field, std::vector<int64_t>& numbers) {
  if (!field.delimited) numbers.push_back(field.value);
  for (ProtoBytes rest = field.bytes; rest.size() > 0 && numbers.size() <= kMaxRanks && status_.ok();) {
    numbers.push_back(TakeVarint(rest));
  }
  if (numbers.size() > kMaxRanks) {
    Fail(absl::ResourceExhaustedError(absl::StrCat("has a list of more than ", kMaxRanks, " numbers")));
  }
}

}  // namespace ndtrace::xplane
