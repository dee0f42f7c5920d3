#include "daemon/import/parse.h"

#include <zlib.h>

#include <cerrno>
#include <memory>

#include "absl/strings/str_cat.h"
#include "base/limits.h"
#include "base/status.h"
#include "daemon/import/kineto.h"
#include "daemon/import/ndtimeline.h"

namespace ndtrace {
namespace {

absl::Status Unreadable(int error) {
  return absl::UnavailableError(absl::StrCat("cannot be read: ", std::generic_category().message(error)));
}

}  // namespace

absl::StatusOr<Trace> ParseTrace(const ByteSource& source, std::string_view file_name) {
  KinetoReader kineto;
  NdtimelineReader ndtimeline;
  JsonObject args;
  const auto take = [&](const JsonObject& event) {
    const std::string_view type = event["ph"].text;
    if (type == "X") return kineto.TakeSpan(event) ? absl::OkStatus() : ndtimeline.TakeSpan(event);
    if (type == "M" && event["name"].text == "thread_name" && args.Parse(event["args"].text)) {
      kineto.NameThread(event["tid"], args["name"].text);
      ndtimeline.NameThread(event["tid"], args["name"].text);
    }
    return absl::OkStatus();
  };
  NDT_RETURN_IF_ERROR(ReadChromeJson(source, {take, [&](const JsonObject& member) { kineto.TakeMember(member); }}));
  if (kineto.recognised()) return kineto.Finish(file_name);
  if (ndtimeline.recognised()) return ndtimeline.Finish();
  return absl::InvalidArgumentError("has neither Kineto's nor ndtimeline's events");
}

absl::StatusOr<Trace> ParseTrace(std::string_view json, std::string_view file_name) {
  const auto read = [&](char* buffer, size_t size) {
    const size_t count = json.copy(buffer, size);
    json.remove_prefix(count);
    return count;
  };
  return ParseTrace(read, file_name);
}

absl::StatusOr<Trace> ParseTraceFile(const std::filesystem::path& path) {
  constexpr unsigned kPackedBufferBytes = 64 << 10;
  std::error_code error;
  if (const uint64_t size = std::filesystem::file_size(path, error); !error && size > kMaxImportBytes) {
    return TraceTooLarge();
  }
  const std::unique_ptr<gzFile_s, decltype(&gzclose)> file(gzopen(path.c_str(), "rbe"), gzclose);
  if (file == nullptr) return Unreadable(errno);
  gzbuffer(file.get(), kPackedBufferBytes);
  const auto read = [&](char* buffer, size_t size) -> absl::StatusOr<size_t> {
    const int count = gzread(file.get(), buffer, size);
    if (count > 0) return count;
    int code = Z_OK;
    gzerror(file.get(), &code);
    if (code == Z_OK) return 0;
    if (code == Z_ERRNO) return Unreadable(errno);
    if (code == Z_BUF_ERROR) return absl::OutOfRangeError("is cut off: its gzip stream has no end");
    return absl::DataLossError("is a damaged gzip file; copy it again");
  };
  return ParseTrace(read, path.filename().string());
}

}  // namespace ndtrace
