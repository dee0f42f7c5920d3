#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "tests/fuzz/mutate.h"

namespace ndtrace::fuzz {

namespace fs = std::filesystem;

// How far an input is taken. Each depth costs several times the one before, so most runs are shallow. An input states
// its depth in its first two bytes, a NUL and a digit, and so always does the same. Without them it is taken all the
// way.
enum Depth : uint8_t {
  kDecode,  // The code that first meets untrusted bytes, with few files or none.
  kStore,   // Up to an open timeline, or for ingest the segments.
  kReport,  // The analysis and its outputs.
  kDepths,
};

struct Target {
  std::string_view name;
  // `folder` does not exist yet, and is removed afterwards.
  void (*run)(std::string_view input, Depth depth, const fs::path& folder);
  std::vector<std::string> (*seeds)(const fs::path& folder);
  void (*mutate)(std::string& input, Random& random);
  // Cuts an input down to a part that kDecode can take alone, so that no time goes into what was not changed.
  void (*keep_one_part)(std::string& input, Random& random);
};

extern const Target kIngestTarget;
extern const Target kCaptureTarget;
extern const Target kImportTarget;
extern const Target kProfilesTarget;
extern const Target kDumpsTarget;
extern const Target kStacksTarget;

// Makes a finding of the input unless `holds`.
void Require(bool holds, std::string_view what);
void RequireOk(const absl::Status& status);

// Counts an error, warning or verdict as coverage. In a build without instrumentation, libFuzzer has no other guide.
void NoteOutcome(std::string_view message);
void NoteOutcome(const absl::Status& status);

}  // namespace ndtrace::fuzz
