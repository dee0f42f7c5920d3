#include <zlib.h>

#include <algorithm>
#include <cerrno>
#include <fstream>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/limits.h"
#include "base/status.h"
#include "base/system.h"
#include "daemon/import/files/unread_formats.h"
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
    } else if (type == "M" && args.Parse(event["args"].text)) {
      for (Candidate& candidate : candidates) candidate.reader->AddMetadata(event, args);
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

// Null for Chrome's JSON, or whatever else no importer recognises.
const Importer* ImporterOf(const TraceInput& input, std::span<const Importer> importers) {
  const auto found = std::ranges::find_if(importers, [&](const Importer& each) {
    return each.recognises != nullptr && each.recognises(input.path, input.head);
  });
  return found != importers.end() ? &*found : nullptr;
}

absl::StatusOr<Trace> ReadPlainCopy(const TraceInput& input, std::span<const Importer> importers,
                                    const std::filesystem::path& scratch) {
  const std::filesystem::path folder = scratch / absl::StrCat("plain-", RandomId());
  NDT_RETURN_IF_ERROR(MakeFolders(folder));
  const absl::Cleanup remove = [&] {
    std::error_code ignored;
    std::filesystem::remove_all(folder, ignored);
  };
  const std::filesystem::path path =
      folder / (input.path.extension() == ".gz" ? input.path.stem() : input.path.filename());
  std::ofstream copy(path, std::ios::binary);
  std::string buffer(256 << 10, '\0');
  for (size_t count = 1; count > 0; copy.write(buffer.data(), count)) {
    NDT_ASSIGN_OR_RETURN(count, input.read(buffer.data(), buffer.size()));
  }
  if (!copy.flush()) return absl::UnavailableError(absl::StrCat("cannot be unpacked into ", scratch.string()));
  return ReadTraceFile(path, importers, scratch);
}

}  // namespace

absl::StatusOr<Trace> ReadTrace(const TraceInput& input, std::span<const Importer> importers) {
  const Importer* importer = ImporterOf(input, importers);
  absl::StatusOr<Trace> trace =
      importer ? MarkImporter(importer->read(input), *importer) : ReadChromeTrace(input, importers);
  if (trace.ok()) return trace;
  return RefuseKnownFormat(input.path, input.head).value_or(trace.status());
}

absl::StatusOr<Trace> ReadTraceFile(const std::filesystem::path& path, std::span<const Importer> importers,
                                    const std::filesystem::path& scratch) {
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
  const TraceInput input{path, unread, read};
  const Importer* importer = ImporterOf(input, importers);
  const bool is_plain = gzdirect(file.get()) != 0 && std::filesystem::is_regular_file(path, error);
  if (importer != nullptr && importer->needs_plain_file && !is_plain) return ReadPlainCopy(input, importers, scratch);
  return ReadTrace(input, importers);
}

}  // namespace ndtrace
