#include <zlib.h>

#include <cerrno>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/limits.h"
#include "base/status.h"
#include "daemon/import/importer.h"

namespace ndtrace {
namespace {

absl::Status Unreadable(int error) {
  return absl::UnavailableError(absl::StrCat("cannot be read: ", std::generic_category().message(error)));
}

absl::Status TraceTooLarge() {
  return absl::ResourceExhaustedError(
      absl::StrCat("is past the limit of ", kMaxImportBytes >> 30, " GiB unpacked; profile fewer steps"));
}

absl::Status GzipStatus(gzFile file) {
  int code = Z_OK;
  gzerror(file, &code);
  if (code == Z_OK) return absl::OkStatus();
  if (code == Z_ERRNO) return Unreadable(errno);
  if (code == Z_BUF_ERROR) return absl::OutOfRangeError("is cut off: its gzip stream has no end");
  return absl::DataLossError("is a damaged gzip file; copy it again");
}

absl::StatusOr<Trace> MarkImporter(absl::StatusOr<Trace> trace, const Importer& importer) {
  if (trace.ok()) trace->importer = &importer;
  return trace;
}

absl::StatusOr<Trace> ReadChromeTrace(const TraceInput& input, std::span<const Importer> importers) {
  struct Candidate {
    const Importer& importer;
    std::unique_ptr<ChromeEventReader> reader;
    bool has_events = false;
  };
  std::vector<Candidate> candidates;
  for (const Importer& importer : importers) {
    if (importer.make_event_reader != nullptr) candidates.push_back({importer, importer.make_event_reader()});
  }
  JsonObject args;
  const auto add_event = [&](const JsonObject& event) {
    const std::string_view type = event["ph"].text;
    if (type == "X") {
      for (Candidate& candidate : candidates) {
        NDT_ASSIGN_OR_RETURN(const bool is_own, candidate.reader->AddEvent(event));
        candidate.has_events |= is_own;
        if (is_own) break;
      }
    } else if (type == "M" && event["name"].text == "thread_name" && args.Parse(event["args"].text)) {
      for (Candidate& candidate : candidates) candidate.reader->NameThread(event["tid"], args["name"].text);
    }
    return absl::OkStatus();
  };
  const auto add_member = [&](const JsonObject& member) {
    for (Candidate& candidate : candidates) candidate.reader->AddMember(member);
  };
  NDT_RETURN_IF_ERROR(ReadChromeJson(input.read, {add_event, add_member}));
  std::vector<std::string> writers;
  for (const auto& [importer, reader, has_events] : candidates) {
    if (has_events) return MarkImporter(reader->Finish(input.path.filename().string()), importer);
    writers.push_back(std::string(importer.event_writer) + "'s");
  }
  return absl::InvalidArgumentError(absl::StrCat("has neither ", absl::StrJoin(writers, " nor "), " events"));
}

}  // namespace

absl::StatusOr<Trace> ReadTrace(const TraceInput& input, std::span<const Importer> importers) {
  for (const Importer& importer : importers) {
    if (importer.recognises != nullptr && importer.recognises(input.path, input.head)) {
      return MarkImporter(importer.read(input), importer);
    }
  }
  return ReadChromeTrace(input, importers);
}

absl::StatusOr<Trace> ReadTraceFile(const std::filesystem::path& path, std::span<const Importer> importers) {
  constexpr unsigned kPackedBufferBytes = 64 << 10;
  std::error_code error;
  if (const uint64_t size = std::filesystem::file_size(path, error); !error && size > kMaxImportBytes) {
    return TraceTooLarge();
  }
  const std::unique_ptr<gzFile_s, decltype(&gzclose)> file(gzopen(path.c_str(), "rbe"), gzclose);
  if (file == nullptr) return Unreadable(errno);
  gzbuffer(file.get(), kPackedBufferBytes);
  char head[4096];
  const int head_bytes = gzread(file.get(), head, sizeof head);
  if (head_bytes < 0) return GzipStatus(file.get());

  // The file may be a pipe, so the head is given out again from memory.
  std::string_view unread(head, head_bytes);
  uint64_t total = 0;
  const auto read = [&](char* buffer, size_t size) -> absl::StatusOr<size_t> {
    const size_t copied = unread.copy(buffer, size);
    unread.remove_prefix(copied);
    const int count = gzread(file.get(), buffer + copied, size - copied);
    if (count < 0 || copied + count == 0) NDT_RETURN_IF_ERROR(GzipStatus(file.get()));
    total += copied + count;
    if (total > kMaxImportBytes) return TraceTooLarge();
    return copied + count;
  };
  return ReadTrace({path, unread, read}, importers);
}

}  // namespace ndtrace
