#include "base/text.h"

#include <random>
#include <set>

#include "tests/support/test_util.h"

namespace ndtrace {
namespace {

using ::testing::ElementsAre;

TEST(ShellWord, QuotesWhatAShellWouldActOn) {
  EXPECT_EQ(ShellWord("runs/a-1.tar"), "runs/a-1.tar");
  EXPECT_EQ(ShellWord(""), "''");
  EXPECT_EQ(ShellWord("it's $(x)"), R"sh('it'\''s $(x)')sh");
  EXPECT_EQ(ShellWord("a\n'"), R"sh($'a\n\'')sh");
}

TEST(Printable, KeepsTextAndEscapesWhatSteersATerminal) {
  EXPECT_EQ(Printable("rank 3: größe 训练 🙂"), "rank 3: größe 训练 🙂");
  EXPECT_EQ(Printable("a\x1b[2J\n"), "a\\x1b[2J\\x0a");
  EXPECT_EQ(Printable("\xc2\x9b"), "\\xc2\\x9b");
  EXPECT_EQ(Printable("\xe2\x80\xa8"), "\\xe2\\x80\\xa8");
  EXPECT_EQ(Printable("\xc0\xaf\xed\xa0\x80\xe8\xae"), "\\xc0\\xaf\\xed\\xa0\\x80\\xe8\\xae");
}

TEST(Printable, RandomBytesComeOutFreeOfControlsAndStayAsTheyAre) {
  std::mt19937 random(1);
  for (int round = 0; round < 2000; ++round) {
    std::string text(random() % 24, '\0');
    for (char& c : text) c = static_cast<char>(random());
    const std::string result = Printable(text);
    for (const unsigned char c : result) ASSERT_TRUE(c >= 0x20 && c != 0x7f && c <= 0xf4);
    ASSERT_EQ(Printable(result), result);
  }
}

TEST(NumberList, RandomSetsSurviveFormattingAndParsing) {
  std::mt19937 random(2);
  for (int round = 0; round < 500; ++round) {
    std::vector<int> numbers(1 + random() % 30);
    for (int& number : numbers) number = random() % 40;
    ASSERT_OK_AND_ASSIGN(const std::vector<int> parsed, ParseNumberList(FormatNumberList(numbers), 40));
    const std::set<int> distinct(numbers.begin(), numbers.end());
    ASSERT_EQ(parsed, std::vector<int>(distinct.begin(), distinct.end()));
  }
}

TEST(NumberList, MergesOverlapsAndRefusesNonsense) {
  EXPECT_THAT(*ParseNumberList("8, 0-2,1-3,", 9), ElementsAre(0, 1, 2, 3, 8));
  for (const char* text : {"", ",", "a", "3-1", "-1", "1-", "1-2-3", "9", "0-99999999999"}) {
    EXPECT_TRUE(absl::IsInvalidArgument(ParseNumberList(text, 9).status())) << text;
  }
}

TEST(Format, GivesThreeDigitsAndAUnit) {
  EXPECT_EQ(FormatDuration(999), "999 ns");
  EXPECT_EQ(FormatDuration(1'250'000), "1.25 ms");
  EXPECT_EQ(FormatDuration(-31'000), "-31.0 us");
  EXPECT_EQ(FormatBytes(3 << 20), "3.00 MiB");
  EXPECT_EQ(FormatBytes(0x1p65), "33554432 TiB");
  EXPECT_EQ(FormatShare(0.312), "31%");
  EXPECT_EQ(FormatShare(0.004), "0.4%");
  EXPECT_EQ(Plural(1, "rank"), "1 rank");
  EXPECT_EQ(Plural(0, "rank"), "0 ranks");
}

TEST(Demangle, LeavesOtherTextAlone) {
  EXPECT_EQ(Demangle("_Z4spinPfi"), "spin(float*, int)");
  EXPECT_EQ(Demangle("i"), "i");
  EXPECT_EQ(Demangle("_Zbroken"), "_Zbroken");
}

}  // namespace
}  // namespace ndtrace
