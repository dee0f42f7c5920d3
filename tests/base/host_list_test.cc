#include "base/host_list.h"

#include <gmock/gmock.h>

#include <random>

namespace ndtrace {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

std::vector<std::string> Hosts(const std::string& text) { return ParseHostList(text).value(); }

TEST(HostList, SlurmRangesExpand) {
  EXPECT_THAT(Hosts("gpu[08-10,12],Login:7000"), ElementsAre("gpu08", "gpu09", "gpu10", "gpu12", "login:7000"));
  EXPECT_THAT(Hosts("r[1-2]n[9-10]-ib"), ElementsAre("r1n9-ib", "r1n10-ib", "r2n9-ib", "r2n10-ib"));
  EXPECT_THAT(Hosts("[fd00::1]:7000, fd00::2 [::1]"), ElementsAre("[fd00::1]:7000", "fd00::2", "::1"));
}

TEST(HostList, EachLaunchersFileGivesItsHosts) {
  for (const char* text : {"a slots=8\nb slots=8 max_slots=8\n", "\xef\xbb\xbf# two\r\n\r\na\tslots = 8 # first\r\nb",
                           "a:8\nb:8:ifhn=b-ib\n", "a\na\nb\nb\n", "me@a\rme@b\r",
                           "a 8 all.q@a UNDEFINED\nb 8 all.q@b UNDEFINED", "a 8 b 8", "a:8,b:8"}) {
    EXPECT_THAT(Hosts(text), ElementsAre("a", "b")) << text;
  }
}

TEST(HostList, FaultsAreNamed) {
  const std::pair<std::string, const char*> cases[] = {
      {"a\nb[3-1]", "line 2"},  {"a[1", "lacks a ]"},    {"a:70000", "bad port"},
      {"# none", "no host"},    {"slots=8", "no host"},  {"a[0-999999999999]", "more than"},
      {"8", "no host name"},    {"unix:/x", "bad port"}, {"a[0-200][0-200]", "more than"},
      {{"a\0b\0", 4}, "UTF-16"}};
  for (const auto& [text, cause] : cases) EXPECT_THAT(ParseHostList(text).status().ToString(), HasSubstr(cause));
}

TEST(HostList, WhatIsAcceptedReadsBackTheSame) {
  std::mt19937 random(3);
  const std::vector<std::string> pieces = {"a", "B", "7", "1025", "[",  "]",  "-", ",",
                                           ":", " ", "=", "@",    "\n", "::", "."};
  int accepted = 0;
  for (int round = 0; round < 5000; ++round) {
    std::string text;
    for (size_t i = random() % 9; i > 0; --i) text += pieces[random() % pieces.size()];
    for (const std::string& host : ParseHostList(text).value_or(std::vector<std::string>())) {
      ++accepted;
      EXPECT_THAT(Hosts(host), ElementsAre(host)) << text;
    }
  }
  EXPECT_GT(accepted, 100);
}

}  // namespace
}  // namespace ndtrace
