// Tries cuptiFinalize in a running job, again and again, with no agent. Threads launch kernels and wait for them, and
// another polls an event, as PyTorch's watchdog does. It prints what became of the job.
//
// The call begins at a moment when no work is in flight and no thread is inside CUDA.
//
// Usage: finalize SECONDS [OPTION...]
//   alone           one launching thread, and none that polls
//   held            threads that enter CUDA meanwhile wait in CUPTI's callback, the only place where a tracer has them
//   unsubscribed    the callbacks are given up before the call
//   in-callback     the call is made by a thread of the job, as it leaves a driver function, and work may be in flight
//   one-core        all threads share a core, so that they are preempted as on a busy host
//   graph-during    a graph is replayed during each recording and after it
//   graph-between   a graph is replayed except during recordings
//   graph-made      a graph is instantiated during each recording, and first replayed after the call
#include <cuda_runtime.h>
#include <cupti.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <set>
#include <shared_mutex>
#include <string>
#include <thread>
#include <vector>

__global__ void add_one(unsigned long long* sum) { atomicAdd(sum, 1); }

namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

std::set<std::string> options;
std::atomic<int> cycle = 0;
unsigned long long* sum = nullptr;
std::atomic<unsigned long long> launched = 0, recorded = 0;

// The job's threads pause between two rounds while a recording starts or stops, so that only the call is on trial.
std::atomic<bool> pausing = false, ending = false;
std::shared_mutex rounds;

std::atomic<bool> closed = false, wanted = false;
std::atomic<int> inside = 0, attachment = 0;
thread_local int depth = 0, depth_of_attachment = 0;
thread_local bool is_tracer = false;
double longest_call_ms = 0;

bool Has(const char* option) { return options.count(option) > 0; }

void Check(int result, const char* what) {
  if (result == 0) return;
  std::printf("%s failed with error %d in cycle %d\n", what, result, cycle.load());
  std::fflush(stdout);
  _exit(1);
}
#define CHECK(call) Check(call, #call)

void Finalize() {
  const Clock::time_point began = Clock::now();
  CHECK(cuptiFinalize());
  longest_call_ms = std::max<double>(longest_call_ms, (Clock::now() - began) / 1.0ms);
  ++attachment;
  inside = 0;
  closed = false;
}

void CUPTIAPI OnCall(void*, CUpti_CallbackDomain, CUpti_CallbackId, const void* data) {
  if (is_tracer) return;
  const int current = attachment;
  if (depth_of_attachment != current) depth = 0, depth_of_attachment = current;
  if (static_cast<const CUpti_CallbackData*>(data)->callbackSite == CUPTI_API_ENTER) {
    if (depth++ > 0) return;
    for (++inside; closed; ++inside) {
      --inside;
      while (closed) std::this_thread::sleep_for(20us);
      if (attachment != current) return;
    }
  } else if (depth > 0 && --depth == 0) {
    if (!wanted.exchange(false)) return void(--inside);
    is_tracer = true;
    closed = Has("held");
    while (inside > 1) std::this_thread::yield();
    Finalize();
    is_tracer = false;
  }
}

void CUPTIAPI Lend(uint8_t** buffer, size_t* size, size_t* max_records) {
  *buffer = static_cast<uint8_t*>(std::malloc(*size = 256 << 10));
  *max_records = 0;
}

void CUPTIAPI Count(CUcontext, uint32_t, uint8_t* buffer, size_t, size_t valid) {
  for (CUpti_Activity* record = nullptr; cuptiActivityGetNextRecord(buffer, valid, &record) == CUPTI_SUCCESS;) {
    recorded += record->kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL;
  }
  std::free(buffer);
}

void RunRounds(bool launches) {
  cudaStream_t stream = nullptr;
  cudaEvent_t event = nullptr;
  for (unsigned seed = gettid(); !ending; std::this_thread::sleep_for(rand_r(&seed) % 300 * 1us)) {
    if (pausing) continue;
    const std::shared_lock lock(rounds);
    if (stream == nullptr) CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    if (event == nullptr) CHECK(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    CHECK(cudaEventQuery(event));
    for (int i = 0; launches && i < 8; ++i, ++launched) add_one<<<1, 1, 0, stream>>>(sum);
    if (launches) CHECK(cudaStreamSynchronize(stream));
  }
}

template <typename Change>
void BetweenRounds(Change change) {
  pausing = true;
  const std::unique_lock lock(rounds);
  change();
  pausing = false;
}

class Graph {
 public:
  Graph() {
    CHECK(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking));
    Instantiate();
  }
  void Instantiate() {
    cudaGraph_t graph = nullptr;
    CHECK(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeRelaxed));
    for (int i = 0; i < kNodes; ++i) add_one<<<1, 1, 0, stream_>>>(sum);
    CHECK(cudaStreamEndCapture(stream_, &graph));
    CHECK(cudaGraphInstantiate(&exec_, graph, 0));
  }
  void Replay() {
    CHECK(cudaGraphLaunch(exec_, stream_));
    CHECK(cudaStreamSynchronize(stream_));
    launched += kNodes;
  }

 private:
  static constexpr int kNodes = 40;
  cudaStream_t stream_ = nullptr;
  cudaGraphExec_t exec_ = nullptr;
};

// Returns whether every kernel of the recording had one record.
bool RecordAndFinalize(Graph& graph) {
  const bool replays = Has("graph-during") || Has("graph-between") || Has("graph-made");
  if (replays) graph.Replay();
  CUpti_SubscriberHandle subscriber = nullptr;
  BetweenRounds([&] {
    CHECK(cuptiSubscribe(&subscriber, OnCall, nullptr));
    CHECK(cuptiEnableDomain(1, subscriber, CUPTI_CB_DOMAIN_DRIVER_API));
    CHECK(cuptiActivityRegisterCallbacks(Lend, Count));
    CHECK(cuptiActivityEnable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL));
    recorded = launched.load();
  });
  std::this_thread::sleep_for(5ms);
  if (Has("graph-during")) graph.Replay();
  if (Has("graph-made")) graph.Instantiate();
  bool exact = false;
  BetweenRounds([&] {
    CHECK(cuptiActivityDisable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL));
    CHECK(cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED));
    exact = recorded == launched;
  });
  std::this_thread::sleep_for(1ms);
  const int before = attachment;
  if (Has("in-callback")) {
    for (wanted = true; attachment == before;) std::this_thread::sleep_for(100us);
  } else {
    BetweenRounds([&] {
      if (Has("unsubscribed")) CHECK(cuptiUnsubscribe(subscriber));
      closed = Has("held");
    });
    Finalize();
  }
  std::this_thread::sleep_for(2ms);
  if (replays) graph.Replay();
  return exact;
}

}  // namespace

int main(int argc, char** argv) {
  is_tracer = true;
  options = {argv + 2, argv + argc};
  if (Has("one-core")) {
    cpu_set_t core{};
    CPU_SET(sched_getcpu(), &core);
    CHECK(sched_setaffinity(0, sizeof core, &core));
  }
  std::signal(SIGSEGV, [](int) {
    dprintf(STDOUT_FILENO, "segmentation fault in cycle %d\n", cycle.load());
    _exit(1);
  });
  CHECK(cudaMalloc(&sum, sizeof *sum));
  CHECK(cudaMemset(sum, 0, sizeof *sum));
  CHECK(cudaDeviceSynchronize());
  Graph graph;
  std::vector<std::thread> threads;
  for (int i = 0; i < (Has("alone") ? 1 : 4); ++i) threads.emplace_back(RunRounds, /*launches=*/i < 3);
  std::this_thread::sleep_for(50ms);

  std::thread([] {
    for (int seen = -1; seen != cycle; std::this_thread::sleep_for(5s)) seen = cycle;
    std::printf("hung in cycle %d\n", cycle.load());
    std::fflush(stdout);
    _exit(1);
  }).detach();
  int inexact = 0;
  for (const auto end = Clock::now() + std::atoi(argv[1]) * 1s; Clock::now() < end; ++cycle)
    inexact += !RecordAndFinalize(graph);

  ending = true;
  for (std::thread& thread : threads) thread.join();
  unsigned long long ran = 0;
  CHECK(cudaMemcpy(&ran, sum, sizeof ran, cudaMemcpyDeviceToHost));
  Check(ran != launched, "the sum");
  std::printf("survived %d cycles; %d had a wrong count; the longest call took %.0f ms\n", cycle.load(), inexact,
              longest_call_ms);
}
