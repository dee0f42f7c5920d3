// ndtrace-fuzz --target=NAME [--write-seeds=FOLDER] [libFuzzer's flags and inputs]. libFuzzer passes over flags that
// begin with two dashes.

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cinttypes>
#include <cstdio>
#include <cstdlib>
#include <fstream>

#include "tests/fuzz/target.h"

extern "C" int LLVMFuzzerRunDriver(int* argc, char*** argv, int (*run)(const uint8_t* data, size_t size));

namespace ndtrace::fuzz {
namespace {

[[gnu::section("__libfuzzer_extra_counters")]] uint8_t outcomes[512];

const Target* chosen = nullptr;
char scratch[4096];

// Of each hundred mutations, how many get each depth.
constexpr std::array<int, kDepths> kDepthShares = {90, 6, 4};
std::array<uint64_t, kDepths> runs;
// The fixed cost of a run, as a length of input.
constexpr size_t kLeastCostBytes = 512;

fs::path EmptyScratch() {
  static const fs::path& folder = *new fs::path(fs::path(scratch) / "input");
  if (access(folder.c_str(), F_OK) == 0) fs::remove_all(folder);
  return folder;
}

Depth TakeDepth(std::string_view& input) {
  if (input.size() < 2 || input[0] != '\0' || input[1] < '0' || input[1] >= '0' + kDepths) return kReport;
  const auto depth = static_cast<Depth>(input[1] - '0');
  input.remove_prefix(2);
  return depth;
}

Depth RandomDepth(Random& random) {
  return static_cast<Depth>(std::discrete_distribution(kDepthShares.begin(), kDepthShares.end())(random));
}

// A run takes time in proportion to its input. Turning down a larger input now and then, in favour of the one before,
// gives each input about the same time and not the same number of runs.
std::string_view ChooseInput(std::string_view offered, Random& random) {
  static std::string& last = *new std::string();
  if (last.empty() || random() % (offered.size() + kLeastCostBytes) < last.size() + kLeastCostBytes) last = offered;
  return last;
}

int RunInput(const uint8_t* data, size_t size) {
  std::string_view input(reinterpret_cast<const char*>(data), size);
  const Depth depth = TakeDepth(input);
  ++runs[depth];
  chosen->run(input, depth, EmptyScratch());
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
  for (const Target* target :
       {&kIngestTarget, &kCaptureTarget, &kImportTarget, &kProfilesTarget, &kDumpsTarget, &kStacksTarget}) {
    if (target->name == FlagValue(argv, "--target=")) chosen = target;
  }
  if (chosen == nullptr) {
    std::fputs(
        "usage: ndtrace-fuzz --target=ingest|capture|import|profiles|dumps|stacks [--write-seeds=FOLDER | INPUT...]\n",
        stderr);
    return 2;
  }
  (fs::temp_directory_path() / "ndtrace-fuzz-XXXXXX").string().copy(scratch, sizeof scratch - 1);
  Require(mkdtemp(scratch) != nullptr, "cannot make a folder in TMPDIR");
  // After a finding it stays, with the files that the input stands for.
  std::atexit([] {
    fs::remove_all(scratch);
    if (runs == decltype(runs){}) return;
    std::fprintf(stderr, "Runs by depth: %" PRIu64 " %" PRIu64 " %" PRIu64 "\n", runs[kDecode], runs[kStore],
                 runs[kReport]);
  });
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

void RequireOk(const absl::Status& status) {
  if (!status.ok()) Require(false, status.ToString());
}

void NoteOutcome(std::string_view message) {
  // Paths and numbers differ from run to run.
  size_t hash = 0;
  for (size_t begin = 0, end = 0; begin < message.size(); begin = end + 1) {
    end = std::min(message.find(' ', begin), message.size());
    const std::string_view word = message.substr(begin, end - begin);
    if (std::ranges::none_of(word, [](char c) { return c >= '/' && c <= '9'; }))
      hash = 31 * hash + std::hash<std::string_view>()(word);
  }
  outcomes[hash % sizeof outcomes] = 1;
}

void NoteOutcome(const absl::Status& status) {
  NoteOutcome(std::string_view(status.message().data(), status.message().size()));
}

}  // namespace ndtrace::fuzz

extern "C" {

// With one core, ParallelFor starts no thread, and an input's coverage is the same each time.
int get_nprocs() { return 1; }

size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size, unsigned seed) {
  namespace fuzz = ndtrace::fuzz;
  fuzz::Random random(seed);
  std::string_view given(reinterpret_cast<const char*>(data), size);
  fuzz::TakeDepth(given);
  std::string input(fuzz::ChooseInput(given, random));
  const fuzz::Depth depth = fuzz::RandomDepth(random);
  if (depth == fuzz::kDecode) fuzz::chosen->keep_one_part(input, random);
  // A deep run costs far more than a change.
  for (int changes = 1 + random() % (2 + depth); changes > 0; --changes) fuzz::chosen->mutate(input, random);
  input.insert(0, {'\0', static_cast<char>('0' + depth)});
  return input.size() > max_size ? size : input.copy(reinterpret_cast<char*>(data), max_size);
}

}  // extern "C"

int main(int argc, char** argv) { return ndtrace::fuzz::Main(argc, argv); }
