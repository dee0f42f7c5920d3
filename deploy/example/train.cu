// The kernels and traffic of a training job on 8 ranks: 2 pipeline stages (1F1B), 2 replicas and 2 tensor shards.
// It learns nothing, and it knows nothing of ndtrace. It starts its own ranks, which share GPUs if there are few.
//
// Usage: train [--steps N] [--slow-rank RANK]
#include <cuda_runtime.h>
#include <nccl.h>
#include <nvtx3/nvToolsExt.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <string_view>

// Work on a few multiprocessors only, so that ranks that share a GPU do not slow each other down.
constexpr int kBlocks = 8;
constexpr int kThreads = 256;

__device__ void Grind(float* values, int count, int rounds) {
  for (int i = blockIdx.x * kThreads + threadIdx.x; i < count; i += kBlocks * kThreads) {
    float value = values[i];
    for (int round = 0; round < rounds; ++round) value = fmaf(value, 0.999f, 0.001f);
    values[i] = value;
  }
}

__global__ void layer_forward(float* activations, int count, int rounds) { Grind(activations, count, rounds); }
__global__ void layer_backward(float* gradients, int count, int rounds) { Grind(gradients, count, 2 * rounds); }
__global__ void adam_update(float* weights, int count, int rounds) { Grind(weights, count, rounds); }

namespace {

constexpr int kPp = 2, kDp = 2, kTp = 2, kRanks = kPp * kDp * kTp;
constexpr int kMicrobatches = 4;
constexpr int kLayers = 3;
constexpr int kActivations = 32 << 10;
constexpr int kWeights = 512 << 10;
constexpr int kRounds = 60000;  // About 2 ms for a layer's forward pass on an H100.
constexpr int kSlowFactor = 2;

struct Options {
  int steps = 8;
  int slow_rank = -1;
};

// In memory that all ranks share. Rank 0 writes the id before the barrier.
struct Rendezvous {
  pthread_barrier_t barrier;
  ncclUniqueId id;
};

[[noreturn]] void Fail(const char* where, const char* problem) {
  std::fprintf(stderr, "train: %s: %s\n", where, problem);
  std::exit(1);
}

void Check(cudaError_t result) {
  if (result != cudaSuccess) Fail("CUDA", cudaGetErrorString(result));
}

void Check(ncclResult_t result) {
  if (result != ncclSuccess) Fail("NCCL", ncclGetErrorString(result));
}

struct Range {
  explicit Range(const char* name) { nvtxRangePushA(name); }
  ~Range() { nvtxRangePop(); }
};

class Trainer {
 public:
  Trainer(ncclComm_t world, int rank, int rounds) : stage_(rank / (kDp * kTp)), rounds_(rounds) {
    const int replica = rank / kTp % kDp, shard = rank % kTp;
    Check(ncclCommSplit(world, replica * kTp + shard, rank, &pp_, nullptr));
    Check(ncclCommSplit(world, stage_ * kTp + shard, rank, &dp_, nullptr));
    Check(ncclCommSplit(world, stage_ * kDp + replica, rank, &tp_, nullptr));
    Check(cudaStreamCreate(&stream_));
    Check(cudaMalloc(&activations_, (2 * kActivations + kWeights) * sizeof(float)));
    gradients_ = activations_ + kActivations;
    weights_ = gradients_ + kActivations;
  }

  ~Trainer() {
    for (ncclComm_t comm : {pp_, dp_, tp_}) Check(ncclCommDestroy(comm));
  }

  // One forward, one backward: each stage runs ahead by as many microbatches as there are stages after it.
  void Step() {
    Range range("step");
    const int ahead = kPp - 1 - stage_;
    for (int i = 0; i < ahead; ++i) {
      Exchange(kRecvForward);
      Forward();
      Exchange(kSendForward);
    }
    Exchange(kRecvForward);
    for (int i = ahead; i < kMicrobatches; ++i) {
      Forward();
      Exchange(kSendForward | kRecvBackward);
      Backward();
      Exchange(i + 1 < kMicrobatches ? kSendBackward | kRecvForward : kSendBackward);
    }
    for (int i = 0; i < ahead; ++i) {
      Exchange(kRecvBackward);
      Backward();
      Exchange(kSendBackward);
    }
    Check(ncclAllReduce(weights_, weights_, kWeights, ncclFloat, ncclAvg, dp_, stream_));
    Optimize();
    Check(cudaGetLastError());
    Check(cudaStreamSynchronize(stream_));
  }

 private:
  static constexpr int kSendForward = 1, kRecvForward = 2, kSendBackward = 4, kRecvBackward = 8;

  // Leaves out the transfers for which this stage has no neighbour.
  void Exchange(int transfers) {
    Check(ncclGroupStart());
    if (const int next = stage_ + 1; next < kPp) {
      if (transfers & kSendForward) Check(ncclSend(activations_, kActivations, ncclFloat, next, pp_, stream_));
      if (transfers & kRecvBackward) Check(ncclRecv(gradients_, kActivations, ncclFloat, next, pp_, stream_));
    }
    if (const int previous = stage_ - 1; previous >= 0) {
      if (transfers & kSendBackward) Check(ncclSend(gradients_, kActivations, ncclFloat, previous, pp_, stream_));
      if (transfers & kRecvForward) Check(ncclRecv(activations_, kActivations, ncclFloat, previous, pp_, stream_));
    }
    Check(ncclGroupEnd());
  }

  void Forward() {
    Range range("forward");
    for (int layer = 0; layer < kLayers; ++layer) {
      layer_forward<<<kBlocks, kThreads, 0, stream_>>>(activations_, kActivations, rounds_);
      Check(ncclAllReduce(activations_, activations_, kActivations, ncclFloat, ncclSum, tp_, stream_));
    }
  }

  void Backward() {
    Range range("backward");
    for (int layer = 0; layer < kLayers; ++layer) {
      layer_backward<<<kBlocks, kThreads, 0, stream_>>>(gradients_, kActivations, rounds_);
      Check(ncclAllReduce(gradients_, gradients_, kActivations, ncclFloat, ncclSum, tp_, stream_));
    }
  }

  void Optimize() {
    Range range("optimizer");
    adam_update<<<kBlocks, kThreads, 0, stream_>>>(weights_, kWeights, rounds_ / 8);
  }

  const int stage_;
  const int rounds_;
  ncclComm_t pp_, dp_, tp_;
  cudaStream_t stream_;
  float *activations_, *gradients_, *weights_;
};

void RunRank(int rank, const Options& options, Rendezvous& rendezvous) {
  setenv("RANK", std::to_string(rank).c_str(), 1);
  setenv("WORLD_SIZE", std::to_string(kRanks).c_str(), 1);
  setenv("NCCL_SOCKET_IFNAME", "lo", 1);
  int gpus = 0;
  Check(cudaGetDeviceCount(&gpus));
  if (gpus < kRanks) {
    // NCCL refuses two ranks on one GPU of one host, so each rank poses as a host.
    setenv("NCCL_HOSTID", ("host-" + std::to_string(rank)).c_str(), 1);
    setenv("NCCL_IB_DISABLE", "1", 1);
  }
  Check(cudaSetDevice(rank % gpus));

  if (rank == 0) Check(ncclGetUniqueId(&rendezvous.id));
  pthread_barrier_wait(&rendezvous.barrier);
  ncclComm_t world;
  Check(ncclCommInitRank(&world, kRanks, rendezvous.id, rank));
  {
    Trainer trainer(world, rank, rank == options.slow_rank ? kSlowFactor * kRounds : kRounds);
    for (int step = 0; step < options.steps; ++step) trainer.Step();
    pthread_barrier_wait(&rendezvous.barrier);
  }
  Check(ncclCommDestroy(world));
  if (rank == 0)
    std::printf("Ran %d steps on %d ranks and %d GPU(s).\n", options.steps, kRanks, std::min(gpus, kRanks));
}

bool Parse(int argc, char** argv, Options& options) {
  if (argc % 2 == 0) return false;
  for (int i = 1; i < argc; i += 2) {
    const std::string_view flag = argv[i], text = argv[i + 1];
    int* value = flag == "--steps" ? &options.steps : flag == "--slow-rank" ? &options.slow_rank : nullptr;
    if (value == nullptr) return false;
    const auto parsed = std::from_chars(text.begin(), text.end(), *value);
    if (parsed.ec != std::errc() || parsed.ptr != text.end() || *value < 0) return false;
  }
  return options.slow_rank < kRanks;
}

}  // namespace

int main(int argc, char** argv) {
  Options options;
  if (!Parse(argc, argv, options)) {
    std::fprintf(stderr, "Usage: %s [--steps N] [--slow-rank 0..%d]\n", argv[0], kRanks - 1);
    return 2;
  }
  void* shared = mmap(nullptr, sizeof(Rendezvous), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (shared == MAP_FAILED) Fail("mmap", "out of memory");
  auto& rendezvous = *static_cast<Rendezvous*>(shared);
  pthread_barrierattr_t attributes;
  pthread_barrierattr_init(&attributes);
  pthread_barrierattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_barrier_init(&rendezvous.barrier, &attributes, kRanks);

  // CUDA does not survive a fork, so this process never calls it. When it ends, so do the ranks.
  for (int rank = 0; rank < kRanks; ++rank) {
    const pid_t pid = fork();
    if (pid < 0) Fail("fork", "cannot start a rank");
    if (pid > 0) continue;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    RunRank(rank, options, rendezvous);
    return 0;
  }
  for (int status = 0; wait(&status) > 0;) {
    if (status != 0) Fail("a rank", "failed; NCCL_DEBUG=WARN may tell why");
  }
}
