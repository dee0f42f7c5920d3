// hung-cluster FOLDER SUBNET PORT serves 256 hosts of a simulated hung job of 2,048 ranks, in one process, at
// SUBNET.X.Y:PORT on loopback. The last host takes connections and never answers. The first host's sockets are in
// FOLDER/0. It prints the culprit when it is ready, and ends with its input.

#include <arpa/inet.h>
#include <poll.h>

#include <cstdio>
#include <deque>

#include "absl/strings/str_cat.h"
#include "daemon/server/host.h"
#include "daemon/server/server.h"
#include "tests/sim/hang.h"
#include "tests/sim/recording.h"

namespace ndtrace {
namespace {

constexpr int kHosts = 256;

void ListenInSilence(const HostPort& address) {
  sockaddr_in where{.sin_family = AF_INET, .sin_port = htons(address.port)};
  inet_pton(AF_INET, address.host.c_str(), &where.sin_addr);
  const int fd = socket(AF_INET, SOCK_STREAM, 0);
  if (bind(fd, reinterpret_cast<sockaddr*>(&where), sizeof where) != 0 || listen(fd, 64) != 0) std::abort();
}

int Main(const std::filesystem::path& folder, const std::string& subnet, uint16_t port) {
  RaiseOpenFileLimit();
  const sim::Layout layout = {.pp = 8, .dp = 32, .tp = 8, .microbatches = 16, .layers = 4};
  const sim::Job job = sim::Job::Run({.layout = layout, .steps = 7}).value();
  const sim::HangFault fault = sim::RandomHangFault(job, sim::HangFault::kSkip, 4, 1).value();
  const std::vector<sim::HungRank> ranks = sim::RunUntilHung(job, std::array{fault}).value();

  const auto address_of = [&](int host) {
    return HostPort{absl::StrCat(subnet, ".", host / 128, ".", 1 + host % 128), port};
  };
  PeerOptions peers;
  for (int host = 0; host < kHosts; ++host) peers.hosts.push_back(address_of(host).ToString());
  ListenInSilence(address_of(kHosts - 1));
  std::deque<Host> hosts;
  std::vector<AgentStream> streams(job.world_size() - job.config().ranks_per_host, {.uid = getuid(), .pid = getpid()});
  for (int host = 0; host < kHosts - 1; ++host) {
    const std::filesystem::path own = folder / absl::StrCat(host);
    hosts.emplace_back(
        HostOptions{.name = absl::StrCat("sim", host), .state_dir = own, .least_stall_ns = kMaxDuration});
    peers.listen = address_of(host);
    // The process ends without shutting them down.
    [[maybe_unused]] Server* server =
        Server::Start(hosts.back(), {.runtime_dir = own, .peers = peers}).value().release();
  }
  for (size_t rank = 0; rank < streams.size(); ++rank) {
    pb::Batch batch;
    batch.set_sequence(1);
    *batch.mutable_records()->mutable_meta() = sim::DefinitionsOf(job, rank);
    EncodeRows(ranks[rank].enqueued, *batch.mutable_records()->mutable_ledger()->mutable_operations());
    hosts[job.HostOf(rank)].Receive(streams[rank], batch).IgnoreError();
  }
  pollfd input{STDIN_FILENO, POLLIN};
  for (int beats = 0; poll(&input, 1, 500) == 0; ++beats) {
    for (size_t rank = 0; rank < streams.size(); ++rank)
      hosts[job.HostOf(rank)].Receive(streams[rank], {}).IgnoreError();
    if (beats == 4) std::printf("%d\n", fault.rank), std::fflush(stdout);
  }
  _exit(0);
}

}  // namespace
}  // namespace ndtrace

int main(int argc, char** argv) { return argc == 4 ? ndtrace::Main(argv[1], argv[2], std::atoi(argv[3])) : 2; }
