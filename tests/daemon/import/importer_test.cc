#include <zlib.h>

#include <fstream>

#include "daemon/import/import.h"
#include "daemon/store/capture.h"
#include "tests/support/test_util.h"

namespace ndtrace {
namespace {

using ::testing::HasSubstr;

constexpr char kToyMagic[] = "\x80TOY";

// A binary format: the magic, a byte for the rank, and a byte for each kernel's duration in nanoseconds.
absl::StatusOr<Trace> ReadToyTrace(const TraceInput& input) {
  std::string bytes;
  char piece[1000];
  for (size_t count = 1; count > 0; bytes.append(piece, count)) {
    NDT_ASSIGN_OR_RETURN(count, input.read(piece, sizeof piece));
  }
  if (bytes.size() < 5) return absl::OutOfRangeError("is cut off");
  Trace trace;
  RankTrace& rank = trace.ranks.emplace_back();
  rank.process.set_rank(bytes[4]);
  const uint32_t name = rank.names.Id("toy_kernel", trace.counted_notes);
  for (int64_t i = 5; i < std::ssize(bytes); ++i) {
    rank.activities.push_back({1000 * i, bytes[i], pb::ACTIVITY_KERNEL, name});
  }
  return trace;
}

class ToyImport : public ::testing::Test {
 protected:
  ToyImport() {
    importers_.push_back(
        {.source = "toy",
         .tool = "toyprof",
         .a_file = "a toy file",
         .capabilities = {.launches = false, .counts_losses = false},
         .recognises = [](const std::filesystem::path&, std::string_view head) { return head.starts_with(kToyMagic); },
         .read = ReadToyTrace});
  }

  void Write(const char* name, const std::string& bytes, bool gzipped = false) {
    gzFile file = gzopen((input_.path() / name).c_str(), gzipped ? "w" : "wT");
    gzwrite(file, bytes.data(), bytes.size());
    ASSERT_EQ(gzclose(file), Z_OK);
  }
  void WriteToy(const char* name, char rank, size_t kernels, bool gzipped = false) {
    Write(name, kToyMagic + std::string(1, rank) + std::string(kernels, 7), gzipped);
  }
  absl::StatusOr<ImportSummary> Import(const FinishRankFolder& finish = [](auto&) { return absl::OkStatus(); }) {
    return ImportTraces(
        {&input_.path(), 1}, capture_, [](size_t, size_t) {}, finish, importers_);
  }

  std::vector<Importer> importers_{RegisteredImporters().begin(), RegisteredImporters().end()};
  TempFolder input_, output_;
  const std::filesystem::path capture_ = output_.path() / "capture";
};

TEST_F(ToyImport, ABinaryFormatBecomesACaptureWithItsCapabilities) {
  WriteToy("a", 1, 3);
  WriteToy("b", 0, 10'000, /*gzipped=*/true);
  Write("log.txt", "loss 2.3");
  ASSERT_OK_AND_ASSIGN(const ImportSummary summary, Import());
  ASSERT_EQ(summary.ranks.size(), 2);
  EXPECT_EQ(summary.ranks[0].kernels, 10'000);
  EXPECT_EQ(summary.ranks[1].kernels, 3);
  EXPECT_EQ(summary.passed_over.size(), 1);

  ASSERT_OK_AND_ASSIGN(const Capture capture, OpenCapture(capture_));
  const pb::Manifest& manifest = capture.parts.at(0).manifest;
  EXPECT_EQ(manifest.source(), "toy");
  EXPECT_TRUE(CapabilitiesOf(manifest).every_kernel);
  EXPECT_FALSE(CapabilitiesOf(manifest).launches);
}

TEST_F(ToyImport, MessagesNameTheRegisteredFormats) {
  EXPECT_THAT(Import().status().ToString(), HasSubstr(" or toyprof"));
  WriteToy("a", 0, 1);
  Write("rank1.json", R"([{"ph": "X", "cat": "kernel", "ts": 1, "dur": 1}])");
  EXPECT_THAT(Import().status().ToString(), HasSubstr("one is a toy file and the other a torch.profiler trace"));
}

TEST_F(ToyImport, TheCallersFilesArePublishedWithTheCaptureOrNothingIs) {
  WriteToy("a", 0, 1);
  EXPECT_TRUE(absl::IsInternal(Import([](auto&) { return absl::InternalError("disk"); }).status()));
  EXPECT_FALSE(std::filesystem::exists(capture_));

  const auto add_file = [&](const std::filesystem::path& folder) {
    EXPECT_FALSE(OpenCapture(capture_).ok());
    std::ofstream(folder / "added") << "text";
    return absl::OkStatus();
  };
  ASSERT_OK(Import(add_file).status());
  EXPECT_TRUE(std::filesystem::exists(OpenCapture(capture_).value().parts.at(0).folder / "added"));
}

}  // namespace
}  // namespace ndtrace
