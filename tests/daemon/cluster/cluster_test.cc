#include "absl/strings/str_cat.h"
#include "base/host_list.h"
#include "daemon/cluster/directory.h"
#include "daemon/cluster/fan_out.h"
#include "tests/support/test_util.h"

namespace ndtrace {
namespace {

using ::testing::ElementsAre;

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
  const PeerOptions options{.hosts = ParseHostList("127.0.0.1:[2000-2999],127.0.0.2:2000,here").value()};
  int64_t now_ns = kSecond;
  pb::PeerRequest identity;
  identity.set_uid(42);
  FanOut fan_out(
      options, {"here.site", [&] { return HostTime{now_ns}; }, [](const auto& /*request*/) { return pb::PeerReply(); }},
      std::make_unique<SimulatedLinks>(now_ns), identity);
  const Peers all = fan_out.AddWithSelf(options.hosts);
  ASSERT_EQ(all.size(), 1002);
  fan_out.Ask(all, [](const Peer& /*peer*/, pb::PeerRequest& /*request*/) {});
  const int64_t agreed_ns = fan_out.AgreeOnTime(all, kSecond);
  EXPECT_GT(agreed_ns, now_ns + kSecond);
  for (const Peer* peer : all) {
    EXPECT_EQ(peer->offset_ns, SimulatedLinks::OffsetNs(peer->target.endpoint));
    EXPECT_EQ(peer->duplicate, peer == all.back());
  }
  EXPECT_EQ(all[1]->target.name, "for uid 42");
}

}  // namespace
}  // namespace ndtrace
