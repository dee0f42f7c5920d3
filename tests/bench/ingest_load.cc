// ingest-load SOCKET RANK BATCHES poses as one recording agent, and sends that many batches of a simulated job's
// kernels and their launches as fast as the daemon takes them. It prints how many records it sent.

#include <cstdio>
#include <cstdlib>

#include "agent/core/control_state.h"
#include "agent/uplink/connection.h"
#include "base/unix_socket.h"
#include "tests/sim/recording.h"

namespace ndtrace {
namespace {

constexpr size_t kKernelsInABatch = 4096;

pb::Records KernelsOf(const sim::Job& job) {
  std::vector<Activity> activities;
  std::vector<Launch> launches;
  for (size_t i = 0; activities.size() < kKernelsInABatch; ++i) {
    if (job.program(0)[i].kind != sim::Instruction::kKernels) continue;
    job.ForEachKernel(0, i, [&](const sim::Kernel& kernel) {
      const auto correlation = static_cast<uint32_t>(activities.size() + 1);
      const uint32_t name = 1 + 4 * job.program(0)[i].flavour % 12 + kernel.index % 4;
      activities.push_back(
          {kernel.start_ns, kernel.end_ns - kernel.start_ns, 0, name, 0, 7, correlation, kernel.blocks});
      launches.push_back({kernel.launch_ns, 4000, correlation});
    });
  }
  pb::Records records;
  EncodeRows(activities, *records.mutable_device()->mutable_activities());
  EncodeRows(launches, *records.mutable_launches());
  return records;
}

int Main(const char* socket, int rank, int batches) {
  const sim::Job job =
      sim::Job::Run({.layout = {.dp = 2, .microbatches = 8, .layers = 8, .kernels_per_layer = 26}}).value();
  Connection connection(ConnectUnix(socket).value());
  pb::Batch batch;
  const auto send = [&] {
    batch.set_sequence(batch.sequence() + 1);
    while (!connection.can_write() && !connection.closed()) connection.Poll(kSecond);
    if (connection.closed()) std::exit(1);
    connection.Write(batch.SerializeAsString());
  };
  batch.set_recording(kSelfStarted);
  batch.mutable_status()->set_state(pb::AGENT_RECORDING);
  pb::Meta& meta = *batch.mutable_records()->mutable_meta() = sim::DefinitionsOf(job, 0);
  meta.mutable_process()->set_instance(rank + 1);
  meta.mutable_process()->set_rank(rank);
  send();
  *batch.mutable_records() = KernelsOf(job);
  for (int i = 0; i < batches; ++i) send();
  std::printf("%zu\n", size_t{2} * batches * batch.records().launches().time_ns_size());
  while (!connection.can_write() && !connection.closed()) connection.Poll(kSecond);
  connection.Finish();
  while (!connection.closed()) connection.Poll(kSecond);
  return 0;
}

}  // namespace
}  // namespace ndtrace

int main(int argc, char** argv) {
  return argc == 4 ? ndtrace::Main(argv[1], std::atoi(argv[2]), std::atoi(argv[3])) : 2;
}
