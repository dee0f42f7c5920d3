#include "daemon/import/json/json.h"

#include <gmock/gmock.h>

#include <random>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "daemon/import/json/chrome_json.h"

namespace ndtrace {
namespace {

using ::testing::ElementsAre;

// The names of the events, with the input handed over at most `piece` bytes at a time.
absl::StatusOr<std::vector<std::string>> EventNames(std::string_view json, size_t piece = SIZE_MAX) {
  std::vector<std::string> names;
  const auto read = [&](char* buffer, size_t size) {
    const size_t count = json.copy(buffer, std::min(size, piece));
    json.remove_prefix(count);
    return count;
  };
  const auto take = [&](const JsonObject& event) {
    names.emplace_back(event["name"].text);
    return absl::OkStatus();
  };
  if (absl::Status status = ReadChromeJson(read, {take, [](const JsonObject&) {}}); !status.ok()) return status;
  return names;
}

TEST(JsonText, ReadsMicrosecondsExactly) {
  EXPECT_EQ(JsonText{"1694128201440979.001"}.Nanoseconds(), 1694128201440979001);
  EXPECT_EQ(JsonText{"0.0005"}.Nanoseconds(), 1);
  EXPECT_EQ(JsonText{"0.00049"}.Nanoseconds(), 0);
  EXPECT_EQ(JsonText{"-2.5"}.Nanoseconds(), -2500);
  EXPECT_EQ(JsonText{"1.694128201440979E+15"}.Nanoseconds(), 1694128201440979000);
  EXPECT_EQ(JsonText{"7e-05"}.Nanoseconds(), 0);
  for (const char* text : {"", "null", "NaN", "1e400", "1e", "12us", "99999999999999999999"}) {
    EXPECT_EQ(JsonText{text}.Nanoseconds(), std::nullopt) << text;
  }
  std::mt19937_64 random(1);
  for (int i = 0; i < 1000; ++i) {
    const int64_t ns = static_cast<int64_t>(random() >> (1 + i % 63));
    ASSERT_EQ(JsonText{absl::StrFormat("%d.%03d", ns / 1000, ns % 1000)}.Nanoseconds(), ns);
  }
}

TEST(JsonObject, KeepsNestedValuesAsWritten) {
  JsonObject object;
  ASSERT_TRUE(object.Parse(R"({"a": [[1], {"b": 2}] , "c": {"d": [3]}, "e": inf, "f": "\u00e9\n", "g": [4, 5]})"));
  EXPECT_THAT(object["a"].Elements(), ElementsAre("[1]", R"({"b": 2})"));
  EXPECT_EQ(object["c"].text, R"({"d": [3]})");
  EXPECT_EQ(object["f"].text, "é\n");
  EXPECT_THAT(*object["g"].Integers(), ElementsAre(4, 5));
  EXPECT_EQ(JsonText{"[0, 1, ..., 99]"}.Integers(), std::nullopt);
}

TEST(ChromeJson, BadBytesInANameDoNotSpoilTheTrace) {
  EXPECT_THAT(*EventNames("[{\"ph\":\"X\",\"name\":\"a\xff\x01\tb\"},{\"name\":\"C:\\dir\"},{\"name\":\"\\ud800\"}]"),
              ElementsAre(R"(a\xff\x01\x09b)", R"(C:\dir)", R"(\ud800)"));
}

TEST(ChromeJson, SplitsEventsWhateverTheirNamesAndThePieces) {
  std::mt19937 random(2);
  for (int round = 0; round < 200; ++round) {
    std::vector<std::string> names(1 + random() % 8);
    std::string json = "\xEF\xBB\xBF{\"before\": [{\"traceEvents\": []}],\r\n\"traceEvents\": [";
    for (std::string& name : names) {
      std::string escaped;
      for (size_t length = random() % 200; length > 0; --length) {
        const char c = random() % 16 == 0 ? "{}[],\"\\"[random() % (round % 2 == 0 ? 5 : 7)] : 'x';
        name += c;
        escaped += (c == '"' || c == '\\' ? "\\" : "") + std::string(1, c);
      }
      absl::StrAppend(&json, &name == names.data() ? "" : ",\n", R"({"args": {"a": [{}, []]}, "name": ")", escaped,
                      "\"}");
    }
    json += "], \"after\": 1}";
    const auto read = EventNames(json, 1 + random() % 500);
    ASSERT_TRUE(read.ok()) << read.status();
    ASSERT_EQ(*read, names);
    ASSERT_TRUE(absl::IsOutOfRange(EventNames(json.substr(0, random() % json.size())).status()));
  }
}

TEST(ChromeJson, TellsForeignFilesFromDamagedTraces) {
  for (const char* foreign :
       {"hello", "[rank0]: loss 2.3", "{\"a\": 1}\n{\"a\": 2}", "[1, 2]", "[{\"a\": 1}]", "{a}"}) {
    EXPECT_TRUE(absl::IsInvalidArgument(EventNames(foreign).status())) << foreign;
  }
  for (const char* damaged : {R"({"traceEvents": [{"a" 1}]})", R"([{"ph": "X"} {}])", R"({"traceEvents": []} {})"}) {
    EXPECT_TRUE(absl::IsDataLoss(EventNames(damaged).status())) << damaged;
  }
}

TEST(ChromeJson, AllowsADepthOf64) {
  const auto nested = [](size_t depth) {
    return R"({"traceEvents": [{"a": )" + std::string(depth - 3, '[') + std::string(depth - 3, ']') + "}]}";
  };
  EXPECT_TRUE(EventNames(nested(64)).ok());
  EXPECT_TRUE(absl::IsResourceExhausted(EventNames(nested(65)).status()));
}

}  // namespace
}  // namespace ndtrace
