// Real interpreters are read by tests/e2e/stacks. These give the reader what no sound one would.

#include <gmock/gmock.h>

#include <random>

#include "agent/stacks/line_table.h"
#include "tests/support/python_image.h"

namespace ndtrace::stacks {
namespace {

using ::testing::Each;
using ::testing::HasSubstr;
using ::testing::SizeIs;

TEST(PythonReader, ReadsASoundImageAndCutsADeepOne) {
  const std::vector<StackFrame> stack(3, {"train", "train.py", 12});
  EXPECT_EQ(PythonImage().ReadStacks(), std::vector(2, stack));
  EXPECT_THAT(PythonImage(1000).ReadStacks(), Each(SizeIs(PythonReader::kMaxDepth)));
}

TEST(PythonReader, EndsWithinItsBoundsWhateverTheMemoryHolds) {
  std::mt19937_64 random(1);
  const PythonImage sound;
  int unchanged = 0;
  for (int round = 0; round < 5000; ++round) {
    PythonImage image = sound;
    for (int change = 0; change < 12; ++change) {
      // Half are pointers into the image, which make cycles.
      const size_t words = image.bytes.size() / 8;
      const uint64_t value = random() % 2 ? PythonImage::kBase + random() % words * 8 : random() >> random() % 64;
      std::memcpy(&image.bytes[random() % words * 8], &value, sizeof value);
    }
    const auto stacks = image.ReadStacks();
    for (const std::vector<StackFrame>& stack : stacks) ASSERT_LE(stack.size(), PythonReader::kMaxDepth);
    unchanged += stacks == PythonImage().ReadStacks();
  }
  EXPECT_GT(unchanged, 0);
  EXPECT_LT(unchanged, 2500);
}

TEST(PythonLayout, SaysWhyAPythonIsUnknown) {
  PythonImage image;
  const auto problem = [&](uint32_t version) { return LayoutOf(version, image.kBase, image).status().ToString(); };
  EXPECT_THAT(problem(0x030f00f0), HasSubstr("this is Python 3.15, and stacks can be read from CPython 3.10 to 3.14"));
  EXPECT_THAT(problem(0x030e00a3), HasSubstr("an early build of Python 3.14"));
  EXPECT_THAT(problem(0x030d00f0), HasSubstr("no usable debug offsets"));
  image.bytes.replace(0, 17, std::string("xdebugpy") + std::string(8, '\0') + "\1");
  EXPECT_THAT(problem(0x030d00f0), HasSubstr("free-threaded"));
}

TEST(LineTable, FollowsLinesBackwardsAndKnowsInstructionsWithoutOne) {
  // 3.10: four bytes one line on, two with no line, and two three lines back.
  const std::string pairs = {4, 1, 2, static_cast<char>(-128), 2, static_cast<char>(-3)};
  // Later: one code unit 100 lines on, one with no location, and one three lines back.
  const std::string locations = "\xe8\x48\x03\xf8\xe8\x07";
  std::vector<uint32_t> old_lines, new_lines;
  for (const int offset : {-2, 0, 2, 4, 6, 8}) {
    old_lines.push_back(LineAt(10, pairs, 10, offset));
    new_lines.push_back(LineAt(12, locations, 10, offset));
  }
  EXPECT_EQ(old_lines, (std::vector<uint32_t>{10, 11, 11, 0, 8, 0}));
  EXPECT_EQ(new_lines, (std::vector<uint32_t>{10, 110, 0, 107, 0, 0}));
}

}  // namespace
}  // namespace ndtrace::stacks
