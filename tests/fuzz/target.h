#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "tests/fuzz/mutate.h"

namespace ndtrace::fuzz {

namespace fs = std::filesystem;

// Both functions get an empty folder of their own.
struct Target {
  std::string_view name;
  void (*run)(std::string_view input, const fs::path& folder);
  std::vector<std::string> (*seeds)(const fs::path& folder);
  void (*mutate)(std::string& input, Random& random);
};

extern const Target kIngestTarget;
extern const Target kCaptureTarget;
extern const Target kImportTarget;

// Makes a finding of the input unless `holds`.
void Require(bool holds, std::string_view what);
void RequireOk(const absl::Status& status);

// Counts an error, warning or verdict as coverage. In a build without instrumentation, libFuzzer has no other guide.
void NoteOutcome(std::string_view message);
void NoteOutcome(const absl::Status& status);

}  // namespace ndtrace::fuzz
