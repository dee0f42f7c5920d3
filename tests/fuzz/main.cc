// ndtrace-fuzz --target=NAME [--write-seeds=FOLDER] [libFuzzer's flags and inputs]. libFuzzer passes over flags that
// begin with two dashes.

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <sstream>

#include "tests/fuzz/target.h"

extern "C" int LLVMFuzzerRunDriver(int* argc, char*** argv, int (*run)(const uint8_t* data, size_t size));

namespace ndtrace::fuzz {
namespace {

[[gnu::section("__libfuzzer_extra_counters")]] uint8_t outcomes[512];

const Target* chosen = nullptr;
char scratch[4096];

fs::path EmptyScratch() {
  const fs::path folder = fs::path(scratch) / "input";
  fs::remove_all(folder);
  fs::create_directory(folder);
  return folder;
}

int RunInput(const uint8_t* data, size_t size) {
  chosen->run({reinterpret_cast<const char*>(data), size}, EmptyScratch());
  return 0;
}

void WriteSeeds(const fs::path& folder) {
  fs::create_directories(folder);
  int number = 0;
  for (const std::string& seed : chosen->seeds(EmptyScratch())) {
    std::ofstream file(folder / ("seed-" + std::to_string(number++)));
    Require(!(file << seed).flush().fail(), "cannot write a seed");
  }
}

std::string_view FlagValue(char** argv, std::string_view flag) {
  for (; *argv != nullptr; ++argv) {
    if (std::string_view(*argv).starts_with(flag)) return *argv + flag.size();
  }
  return "";
}

int Main(int argc, char** argv) {
  for (const Target* target : {&kIngestTarget, &kCaptureTarget, &kImportTarget}) {
    if (target->name == FlagValue(argv, "--target=")) chosen = target;
  }
  if (chosen == nullptr) {
    std::fputs("usage: ndtrace-fuzz --target=ingest|capture|import [--write-seeds=FOLDER | INPUT...]\n", stderr);
    return 2;
  }
  (fs::temp_directory_path() / "ndtrace-fuzz-XXXXXX").string().copy(scratch, sizeof scratch - 1);
  Require(mkdtemp(scratch) != nullptr, "cannot make a folder in TMPDIR");
  // After a finding it stays, with the files that the input stands for.
  std::atexit([] { fs::remove_all(scratch); });
  const std::string_view seeds = FlagValue(argv, "--write-seeds=");
  if (seeds.empty()) return LLVMFuzzerRunDriver(&argc, &argv, RunInput);
  WriteSeeds(seeds);
  return 0;
}

}  // namespace

void Require(bool holds, std::string_view what) {
  if (holds) return;
  std::fprintf(stderr, "ndtrace-fuzz: %.*s\n", static_cast<int>(what.size()), what.data());
  std::abort();
}

void RequireOk(const absl::Status& status) { Require(status.ok(), status.ToString()); }

void NoteOutcome(std::string_view message) {
  // Paths and numbers differ from run to run.
  std::istringstream words{std::string(message)};
  std::string plain;
  for (std::string word; words >> word;) {
    if (word.find_first_of("/0123456789") == std::string::npos) plain += word;
  }
  outcomes[std::hash<std::string>()(plain) % sizeof outcomes] = 1;
}

void NoteOutcome(const absl::Status& status) { NoteOutcome(status.ToString()); }

}  // namespace ndtrace::fuzz

extern "C" {

// With one core, ParallelFor starts no thread, and an input's coverage is the same each time.
int get_nprocs() { return 1; }

size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size, unsigned seed) {
  ndtrace::fuzz::Random random(seed);
  std::string input(reinterpret_cast<const char*>(data), size);
  // A run costs far more than a change.
  for (int changes = 1 + random() % 4; changes > 0; --changes) ndtrace::fuzz::chosen->mutate(input, random);
  return input.empty() || input.size() > max_size ? size : input.copy(reinterpret_cast<char*>(data), max_size);
}

}  // extern "C"

int main(int argc, char** argv) { return ndtrace::fuzz::Main(argc, argv); }
