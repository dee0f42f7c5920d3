#include <random>

#include "absl/strings/str_cat.h"
#include "daemon/peer/directory.h"
#include "daemon/peer/fan_out.h"
#include "daemon/peer/host_list.h"
#include "tests/support/test_util.h"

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

// Each target's endpoint, or "refused".
std::vector<std::string> Endpoints(const std::vector<std::string>& names, const PeerOptions& options) {
  const std::map<std::string, std::vector<std::string>> dns = {
      {"gpu1", {"10.0.0.1"}}, {"gpu1.site", {"10.0.0.1"}}, {"pods", {"10.0.0.1", "10.2.0.7", "10.9.0.1"}}};
  const auto resolve = [&](const std::vector<std::string>& asked, int64_t /*timeout_ns*/) {
    std::vector<Addresses> found;
    found.reserve(asked.size());
    for (const std::string& name : asked) found.emplace_back(dns.contains(name) ? dns.at(name) : std::vector{name});
    return found;
  };
  std::vector<std::string> endpoints;
  for (const std::vector<PeerTarget>& each : FindTargets(names, options, resolve)) {
    for (const PeerTarget& target : each)
      endpoints.push_back(target.status.ok() ? target.endpoint.ToString() : "refused");
  }
  return endpoints;
}

TEST(Directory, OnlyConfiguredHostsAndPortsAreAllowed) {
  PeerOptions options{.hosts = {"gpu1.site:7000"}, .subnets = {*Subnet::Parse("10.2.0.0/15")}, .plain_text = true};
  EXPECT_THAT(Endpoints({"gpu1", "gpu1:7001", "10.3.0.1", "10.3.0.1:7000", "10.4.0.1"}, options),
              ElementsAre("10.0.0.1:7000", "refused", "10.3.0.1:7437", "refused", "refused"));
  EXPECT_THAT(Endpoints({"pods"}, options), ElementsAre("10.0.0.1:7000", "10.2.0.7:7437", "refused"));
  options.plain_text = false;
  options.hosts.emplace_back("127.0.0.2");
  EXPECT_THAT(Endpoints({"gpu1", "127.0.0.2"}, options), ElementsAre("refused", "127.0.0.2:7437"));
  EXPECT_THAT(Endpoints({"127.0.0.2"}, {}), ElementsAre("refused"));
}

// Hosts whose clocks are as many hours ahead as their port's number. A connection's first call is slow on its way out.
class SimulatedLinks : public PeerLinks {
 public:
  explicit SimulatedLinks(int64_t& now_ns) : now_ns_(now_ns) {}

  static int64_t OffsetNs(const HostPort& endpoint) { return endpoint.port * 3600 * kSecond; }

  void Ask(const std::vector<HostPort>& endpoints, int64_t /*timeout_ns*/,
           const std::function<pb::PeerRequest(size_t)>& make,
           const std::function<void(size_t, absl::StatusOr<pb::PeerReply>)>& take) override {
    for (size_t i = 0; i < endpoints.size(); ++i) {
      pb::PeerReply reply;
      reply.set_host(absl::StrCat("for uid ", make(i).uid()));
      now_ns_ += connected_ ? kMillisecond : kSecond;
      reply.set_daemon(endpoints[i].port);
      reply.set_now_ns(now_ns_ + OffsetNs(endpoints[i]));
      now_ns_ += kMillisecond;
      take(i, reply);
    }
    connected_ = true;
  }

  void Fetch(const std::vector<HostPort>& /*endpoints*/, int64_t /*timeout_ns*/, const pb::PeerRequest& /*request*/,
             const std::function<bool(size_t, pb::FetchChunk&)>& /*take*/,
             const std::function<void(size_t, const absl::Status&)>& /*end*/) override {}

 private:
  int64_t& now_ns_;
  bool connected_ = false;
};

TEST(FanOut, ClocksAreComparedWithoutTheHandshakeAndADaemonCountsOnce) {
  const PeerOptions options{.hosts = Hosts("127.0.0.1:[2000-2999],127.0.0.2:2000,here")};
  int64_t now_ns = kSecond;
  pb::PeerRequest identity;
  identity.set_uid(42);
  FanOut fan_out(options,
                 {"here.site", [&] { return now_ns; }, [](const auto& /*request*/) { return pb::PeerReply(); }},
                 std::make_unique<SimulatedLinks>(now_ns), identity);
  const Contacts all = fan_out.AddWithSelf(options.hosts);
  ASSERT_EQ(all.size(), 1002);
  fan_out.Ask(all, [](const Contact& /*contact*/, pb::PeerRequest& /*request*/) {});
  const int64_t agreed_ns = fan_out.AgreeOnTime(all, kSecond);
  EXPECT_GT(agreed_ns, now_ns + kSecond);
  for (const Contact* contact : all) {
    EXPECT_EQ(contact->offset_ns, SimulatedLinks::OffsetNs(contact->target.endpoint));
    EXPECT_EQ(contact->duplicate, contact == all.back());
  }
  EXPECT_EQ(all[1]->target.name, "for uid 42");
}

}  // namespace
}  // namespace ndtrace
