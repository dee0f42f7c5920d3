// hung-cluster FOLDER SUBNET PORT serves the 256 hosts of a simulated hung job of 2,048 ranks, each in a process of its
// own, at SUBNET.X.Y:PORT on loopback. The last host takes connections and never answers. Host N's sockets are in
// FOLDER/N. It prints the culprit, and ends with its input.

#include <arpa/inet.h>
#include <poll.h>

#include <cstdio>

#include "absl/strings/str_cat.h"
#include "daemon/node/node.h"
#include "daemon/rpc/server.h"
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

[[noreturn]] void ServeHost(const sim::Job& job, const std::vector<sim::HungRank>& ranks, int number,
                            const ServerOptions& options) {
  Node node({.name = absl::StrCat("sim", number), .state_dir = options.runtime_dir, .least_stall_ns = kMaxDuration});
  std::vector<AgentStream> streams(job.config().ranks_per_host, {.uid = getuid(), .pid = getpid()});
  int rank = number * streams.size();
  for (AgentStream& stream : streams) {
    pb::Batch batch;
    batch.set_sequence(1);
    *batch.mutable_records()->mutable_meta() = sim::DefinitionsOf(job, rank);
    EncodeRows(ranks[rank++].enqueued, *batch.mutable_records()->mutable_ledger()->mutable_operations());
    node.ingest.Receive(stream, batch).IgnoreError();
  }
  const std::unique_ptr<Server> server = Server::Start(node, options).value();
  for (pollfd input{STDIN_FILENO, POLLIN}; poll(&input, 1, 500) == 0;) {
    for (AgentStream& stream : streams) node.ingest.Receive(stream, {}).IgnoreError();
  }
  _exit(0);
}

int Main(const std::filesystem::path& folder, const std::string& subnet, uint16_t port) {
  const sim::Layout layout = {.pp = 8, .dp = 32, .tp = 8, .microbatches = 16, .layers = 4, .kernels_per_layer = 128};
  const sim::Job job = sim::Job::Run({.layout = layout, .steps = 6}).value();
  const sim::HangFault fault = sim::RandomHangFault(job, sim::HangFault::kSkip, 3, 1).value();
  const std::vector<sim::HungRank> ranks = sim::RunUntilHung(job, std::array{fault}).value();

  const auto address_of = [&](int host) {
    return HostPort{absl::StrCat(subnet, ".", host / 128, ".", 1 + host % 128), port};
  };
  PeerOptions peers;
  for (int host = 0; host < kHosts; ++host) peers.hosts.push_back(address_of(host).ToString());
  for (int host = 0; host < kHosts - 1; ++host) {
    peers.listen = address_of(host);
    if (fork() == 0) ServeHost(job, ranks, host, {.runtime_dir = folder / absl::StrCat(host), .peers = peers});
  }
  ListenInSilence(address_of(kHosts - 1));
  std::printf("%d\n", fault.rank);
  std::fflush(stdout);
  return std::getchar() == EOF ? 0 : 1;
}

}  // namespace
}  // namespace ndtrace

int main(int argc, char** argv) { return argc == 4 ? ndtrace::Main(argv[1], argv[2], std::atoi(argv[3])) : 2; }
