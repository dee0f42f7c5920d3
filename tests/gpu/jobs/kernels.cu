// A CUDA program that does exactly the work that it is told to. Commands are its arguments or, without any, lines of
// its input. Each is answered with a line that begins with "done".
//
//   eager N              launches N kernels
//   graph NODES REPLAYS  captures a graph of NODES kernels and replays it
//   copy N, memset N     N copies or memsets
//   spin MICROSECONDS    one kernel that runs for this long
//   pair MICROSECONDS    two such kernels on two streams, many times; answers the median wall time in microseconds
//   timed-pair MICROSECONDS  the same, with timing events around the first kernel
//   count                answers how many eager and graph kernels have run, as the GPU counted them
//   exit CODE
#include <cuda_runtime.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <iostream>
#include <sstream>
#include <string>
#include <vector>

#define CHECK(call)                                                  \
  if (cudaError_t error = (call); error != cudaSuccess) {            \
    std::cerr << #call << ": " << cudaGetErrorString(error) << '\n'; \
    std::exit(1);                                                    \
  }

__global__ void eager_kernel(int* count) { ++*count; }
__global__ void graph_kernel(int* count) { ++*count; }

__global__ void spin_kernel(int64_t duration_ns) {
  int64_t start_ns, now_ns;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start_ns));
  do {
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now_ns));
  } while (now_ns - start_ns < duration_ns);
}

namespace {

constexpr int kBufferBytes = 4096;
constexpr int kPairRepeats = 21;

cudaStream_t first, second;
int* count;
char* buffer;

void ReplayGraph(int nodes, int replays) {
  cudaGraph_t graph;
  cudaGraphExec_t executable;
  CHECK(cudaStreamBeginCapture(first, cudaStreamCaptureModeGlobal));
  for (int i = 0; i < nodes; ++i) graph_kernel<<<1, 1, 0, first>>>(count);
  CHECK(cudaStreamEndCapture(first, &graph));
  CHECK(cudaGraphInstantiateWithFlags(&executable, graph, 0));
  for (int i = 0; i < replays; ++i) CHECK(cudaGraphLaunch(executable, first));
}

double MedianPairMicroseconds(int64_t duration_ns, bool timed) {
  cudaEvent_t before, after;
  CHECK(cudaEventCreate(&before));
  CHECK(cudaEventCreate(&after));
  std::vector<double> times;
  for (int i = 0; i < kPairRepeats; ++i) {
    auto start = std::chrono::steady_clock::now();
    if (timed) CHECK(cudaEventRecord(before, first));
    spin_kernel<<<1, 1, 0, first>>>(duration_ns);
    if (timed) CHECK(cudaEventRecord(after, first));
    spin_kernel<<<1, 1, 0, second>>>(duration_ns);
    CHECK(cudaDeviceSynchronize());
    times.push_back(std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count());
  }
  std::sort(times.begin(), times.end());
  return times[times.size() / 2];
}

void Execute(const std::string& line) {
  std::string command, answer;
  int64_t n = 0, replays = 0;
  std::istringstream(line) >> command >> n >> replays;
  if (command == "eager") {
    for (int i = 0; i < n; ++i) eager_kernel<<<1, 1, 0, first>>>(count);
  } else if (command == "graph") {
    ReplayGraph(n, replays);
  } else if (command == "copy") {
    for (int i = 0; i < n; ++i) {
      CHECK(cudaMemcpyAsync(buffer, buffer + kBufferBytes, kBufferBytes, cudaMemcpyDeviceToDevice, first));
    }
  } else if (command == "memset") {
    for (int i = 0; i < n; ++i) CHECK(cudaMemsetAsync(buffer, 0, kBufferBytes, first));
  } else if (command == "spin") {
    spin_kernel<<<1, 1, 0, first>>>(n * 1000);
  } else if (command == "pair" || command == "timed-pair") {
    answer = std::to_string(MedianPairMicroseconds(n * 1000, command == "timed-pair"));
  } else if (command == "count") {
    answer = std::to_string(*count);
  } else if (command == "exit") {
    std::exit(n);
  } else {
    std::cerr << "unknown command: " << line << '\n';
    std::exit(2);
  }
  CHECK(cudaGetLastError());
  CHECK(cudaDeviceSynchronize());
  std::cout << "done " << answer << std::endl;
}

}  // namespace

int main(int argc, char** argv) {
  CHECK(cudaStreamCreateWithFlags(&first, cudaStreamNonBlocking));
  CHECK(cudaStreamCreateWithFlags(&second, cudaStreamNonBlocking));
  CHECK(cudaMalloc(&buffer, 2 * kBufferBytes));
  // In host memory, so that setting and reading it are no work for the GPU.
  CHECK(cudaMallocHost(&count, sizeof(*count)));
  *count = 0;
  for (int i = 1; i < argc; ++i) Execute(argv[i]);
  for (std::string line; argc == 1 && std::getline(std::cin, line);) Execute(line);
}
