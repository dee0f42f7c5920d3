// A real coordinator and real relays, among thousands of hosts whose nodes are simulated.

#include <set>

#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "daemon/cluster/coordinator.h"
#include "proto/roster.h"
#include "proto/snapshot.pb.h"
#include "tests/support/test_util.h"

namespace ndtrace {
namespace {

// Each host has one rank, and a clock that is as many seconds ahead as its number.
class SimulatedCluster {
 public:
  struct Host {
    bool dead = false;
    bool old = false;
    bool dies_after_relaying_start = false;
    uint64_t recording = 0;
    bool running = false;
    int64_t begin_ns = 0;
    uint32_t place = 0;
    pb::Roster roster;
    size_t bytes = 0;  // Of the requests that it got.
  };

  explicit SimulatedCluster(int size)
      : hosts(size),
        node_({.name = "login", .state_dir = folder_.path(), .write_threads = 0, .now = [] { return kNow; }}) {
    for (int host = 0; host < size; ++host) options_.hosts.push_back(AddressOf(host));
  }

  Coordinator MakeCoordinator() { return {responder_, options_, std::make_unique<Links>(*this, true), {1000}}; }
  // What `stop` finds from this host, which knows of no others but by its roster.
  absl::StatusOr<JobHosts> FindFrom(int host) {
    searcher_.emplace(subnet_only_, LocalPeerOf(host), std::make_unique<Links>(*this, false), pb::PeerRequest());
    return FindRecording(*searcher_, {}, pb::PeerFind::STOP, 0);
  }
  // The most that any host has got since this was last asked.
  size_t TakeMostBytes() {
    size_t most = 0;
    for (Host& host : hosts) most = std::max(most, std::exchange(host.bytes, 0));
    return most;
  }

  static constexpr HostTime kNow{1000 * kSecond};
  std::vector<Host> hosts;
  std::set<int> called_by_coordinator;

 private:
  class Links : public PeerLinks {
   public:
    Links(SimulatedCluster& cluster, bool of_coordinator) : cluster_(cluster), of_coordinator_(of_coordinator) {}

    void Ask(const std::vector<HostPort>& endpoints, int64_t /*timeout_ns*/,
             const std::function<pb::PeerRequest(size_t)>& make,
             const std::function<void(size_t, absl::StatusOr<pb::PeerReply>)>& take) override {
      for (size_t i = 0; i < endpoints.size(); ++i) {
        const std::vector<std::string> bytes = absl::StrSplit(endpoints[i].host, '.');
        const int host = (std::stoi(bytes[2]) - 100) * 100 + std::stoi(bytes[3]) - 100;
        if (of_coordinator_) cluster_.called_by_coordinator.insert(host);
        take(i, cluster_.Call(host, make(i)));
      }
    }

    void Fetch(const std::vector<HostPort>& /*endpoints*/, int64_t /*timeout_ns*/, const pb::PeerRequest& /*request*/,
               const std::function<bool(size_t, pb::FetchChunk&)>& /*take*/,
               const std::function<void(size_t, const absl::Status&)>& /*end*/) override {}

   private:
    SimulatedCluster& cluster_;
    bool of_coordinator_;
  };

  static std::string AddressOf(int host) { return absl::StrFormat("127.1.%d.%d", 100 + host / 100, 100 + host % 100); }

  LocalPeer LocalPeerOf(int host) {
    return {AddressOf(host), [host] { return kNow + host * kSecond; },
            [this, host](const pb::PeerRequest& request) { return Answer(host, request); }};
  }

  absl::StatusOr<pb::PeerReply> Call(int number, const pb::PeerRequest& request) {
    Host& host = hosts[number];
    if (host.dead) return absl::UnavailableError("it is down");
    host.bytes += request.ByteSizeLong();
    if (!request.has_relay() || host.old) return Answer(number, request);
    FanOut relay(subnet_only_, LocalPeerOf(number), std::make_unique<Links>(*this, false), {});
    pb::PeerReply reply = relay.Relay(request.relay(), {});
    host.dead = host.dies_after_relaying_start && request.relay().calls(0).request().has_start();
    if (host.dead) return absl::UnavailableError("it is down");
    return reply;
  }

  pb::PeerReply Answer(int number, const pb::PeerRequest& request) {
    Host& host = hosts[number];
    pb::PeerReply reply;
    reply.set_daemon(number + 1);
    reply.set_host(AddressOf(number));
    reply.set_now_ns(kNow + number * kSecond);
    if (request.has_find()) {
      pb::HostFound& found = *reply.mutable_found();
      pb::JobSummary& job = *found.mutable_status()->mutable_job();
      job.set_name("job"), job.set_alive(true), job.add_ranks(number), job.set_world_size(hosts.size());
      found.set_recording(host.recording), found.set_running(host.running), found.set_takes_roster_piece(!host.old);
      if (host.recording != 0) found.set_place(host.place);
      if (request.find().with_roster()) *found.mutable_roster() = host.roster;
    } else if (request.has_start()) {
      const pb::PeerStart& start = request.start();
      host.recording = start.recording(), host.running = true, host.begin_ns = start.begin_ns();
      host.roster = start.roster(), host.place = start.place();
      reply.mutable_started()->set_answered(1);
    } else if (request.has_stop()) {
      host.running = false;
      reply.mutable_stopped()->set_recording(host.recording);
    } else if (request.has_snapshot()) {
      pb::JobSnapshot snapshot;
      snapshot.add_hosts();
      reply.mutable_snapshot()->set_snapshot(snapshot.SerializeAsString());
    }
    return reply;
  }

  TempFolder folder_;
  Node node_;
  Responder responder_{node_};
  PeerOptions options_;
  const PeerOptions subnet_only_{.subnets = {*Subnet::Parse("127.1.0.0/16")}};
  std::optional<FanOut> searcher_;
};

size_t CountServed(const auto& hosts) {
  return std::ranges::count_if(hosts, [](const auto& host) { return host.problem().empty(); });
}

// The most bytes that any host gets for `start`, `hang` and `stop`.
std::vector<size_t> RunCommands(SimulatedCluster& cluster, size_t alive) {
  std::vector<size_t> bytes;
  EXPECT_EQ(CountServed(cluster.MakeCoordinator().Start({}).value().hosts()), alive);
  bytes.push_back(cluster.TakeMostBytes());
  pb::JobSnapshot snapshot;
  snapshot.ParseFromString(cluster.MakeCoordinator().Snapshot({}).value().snapshot());
  EXPECT_EQ(CountServed(snapshot.hosts()), alive);
  bytes.push_back(cluster.TakeMostBytes());
  EXPECT_EQ(CountServed(cluster.MakeCoordinator().Stop({}).value().hosts()), alive);
  bytes.push_back(cluster.TakeMostBytes());
  for (size_t number = 0; number < cluster.hosts.size(); ++number) {
    const SimulatedCluster::Host& host = cluster.hosts[number];
    if (host.dead) continue;
    EXPECT_FALSE(host.running) << number;
    EXPECT_EQ(host.begin_ns - number * kSecond, cluster.hosts[1].begin_ns - kSecond) << number;
  }
  return bytes;
}

TEST(Relays, NoHostGetsMoreBytesInALargerJob) {
  SimulatedCluster smaller(2'500), larger(10'000);
  const std::vector<size_t> before = RunCommands(smaller, 2'500), after = RunCommands(larger, 10'000);
  for (size_t command = 0; command < before.size(); ++command) {
    std::printf("At most %zu bytes to each of 2,500 hosts, and %zu to each of 10,000\n", before[command],
                after[command]);
    EXPECT_LT(after[command], 1.05 * before[command]);
  }
  EXPECT_LT(larger.called_by_coordinator.size(), 400);
}

TEST(Relays, TheHostsOfLostAndOlderRelaysAreReached) {
  SimulatedCluster cluster(10'000);
  // A rack with several relays in it, single relays, and hosts all over.
  for (int host = 3'000; host < 3'300; ++host) cluster.hosts[host].dead = true;
  for (int host = 0; host < 10'000; host += 640) cluster.hosts[host].dead = true;
  for (int host = 7; host < 10'000; host += 101) cluster.hosts[host].dead = true;
  for (int host = 5'000; host < 5'070; ++host) cluster.hosts[host].old = true;
  RunCommands(cluster, std::ranges::count(cluster.hosts, false, &SimulatedCluster::Host::dead));
  EXPECT_EQ(cluster.hosts[5'001].roster.entries_size(), 10'000);

  ASSERT_OK_AND_ASSIGN(const JobHosts found, cluster.FindFrom(2'999));
  EXPECT_EQ(found.hosts.size(), std::ranges::count(cluster.hosts, false, &SimulatedCluster::Host::dead));
}

TEST(Relays, OneThatDiesBeforeItAnswersLosesNoOtherHost) {
  SimulatedCluster cluster(1'000);
  cluster.hosts[128].dies_after_relaying_start = true;
  RunCommands(cluster, 999);
}

TEST(Roster, PiecesThatAreReadTogetherNameEveryHost) {
  pb::Roster whole, gathered;
  for (int host = 0; host < 700; ++host) whole.add_entries()->set_address(absl::StrCat("host", host));
  whole.set_size(700);
  for (uint32_t place = 0; place < 700; place += 20) AddToRoster(RosterFor(whole, place), gathered);
  for (int host = 0; host < 700; ++host) ASSERT_EQ(gathered.entries(host).address(), whole.entries(host).address());
  EXPECT_EQ(RosterFor(gathered, 5).SerializeAsString(), RosterFor(whole, 5).SerializeAsString());
}

}  // namespace
}  // namespace ndtrace
