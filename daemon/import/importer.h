#pragma once

// What a file format provides to `import`. Each format has a folder here, and a line in registry.cc.
//
// An error's message follows the file's name, as in "is cut off". Its code decides what becomes of the file:
//
//   InvalidArgument     It is not a usable trace. It is passed over if it was found in a folder.
//   OutOfRange          It is cut off.
//   DataLoss            It is a trace, and malformed.
//   ResourceExhausted   It is past a limit.

#include <filesystem>
#include <memory>
#include <span>
#include <string_view>

#include "absl/status/statusor.h"
#include "daemon/import/json/chrome_json.h"
#include "daemon/import/trace.h"
#include "daemon/store/capabilities.h"

namespace ndtrace {

// An open file. If it is gzipped, `head` and `read` give the unpacked bytes.
struct TraceInput {
  std::filesystem::path path;
  std::string_view head;  // The first 4 KiB, or all of a shorter file.
  ByteSource read;        // Streams the file from its first byte, once, and fails past kMaxImportBytes.
};

// Reads one file in Chrome's JSON format. Only the events tell which tool wrote such a file, and they may come in any
// order. So the file is parsed once, and the readers of all these formats see its events.
class ChromeEventReader {
 public:
  virtual ~ChromeEventReader() = default;

  // Takes a complete ("X") event. Returns true if it is this format's, and later readers then do not see it.
  virtual absl::StatusOr<bool> AddEvent(const JsonObject& event) = 0;
  // Takes a metadata ("M") event, such as a thread's name.
  virtual void AddMetadata(const JsonObject& /*event*/, const JsonObject& /*args*/) {}
  // Takes a top-level member other than traceEvents.
  virtual void AddMember(const JsonObject& /*member*/) {}
  // Called only on the first reader in the registry that had an event of its own.
  virtual absl::StatusOr<Trace> Finish(std::string_view file_name) = 0;
};

// Its functions are called on several threads at once, each with another file.
struct Importer {
  std::string_view source;  // The capture's `source`: "kineto".
  std::string_view tool;    // For messages: "torch.profiler",
  std::string_view a_file;  // and "a torch.profiler trace".
  Capabilities capabilities;
  bool file_holds_whole_job = false;  // If so, a second file is an error.

  // A format sets either these two. The first importer that recognises a file reads it, before Chrome's JSON is tried,
  bool (*recognises)(const std::filesystem::path& path, std::string_view head) = nullptr;
  absl::StatusOr<Trace> (*read)(const TraceInput& input) = nullptr;

  // or these two, if it is Chrome's JSON.
  std::unique_ptr<ChromeEventReader> (*make_event_reader)() = nullptr;
  std::string_view event_writer;  // For messages: "Kineto".

  // It opens TraceInput::path itself, so a gzipped file or a pipe is first copied into a plain file.
  bool needs_plain_file = false;
};

std::span<const Importer> RegisteredImporters();

// Has the importer that recognises the file read it.
absl::StatusOr<Trace> ReadTrace(const TraceInput& input, std::span<const Importer> importers);
// A plain copy, if one is needed, is made under `scratch`.
absl::StatusOr<Trace> ReadTraceFile(const std::filesystem::path& path, std::span<const Importer> importers,
                                    const std::filesystem::path& scratch = std::filesystem::temp_directory_path());

}  // namespace ndtrace
