// A CUDA program that does exactly the work that it is told to. Commands are its arguments or, without any, lines of
// its input. Each is answered with a line that begins with "done".
//
//   eager N              launches N kernels
//   graph NODES REPLAYS  captures a graph of NODES kernels and replays it
//   copy N, memset N     N copies or memsets
//   spin MICROSECONDS    one kernel that runs for this long
//   pair MICROSECONDS    two such kernels on two streams, many times; answers the median wall time in microseconds
//   timed-pair MICROSECONDS  the same, with timing events around the first kernel
//   threads N            from each of four threads at once, N kernels and N replays of a graph of ten
//   flood THOUSANDS      that many thousand graph kernels, from four threads
//   noise                from now on, three threads launch kernels and replay graphs of their own
//   workers N            from each of four threads at once, N kernels and no graph
//   bursts               from now on, three threads launch kernels every few milliseconds, and no graph
//   sync                 waits for the GPU, as every command does until there are such threads
//   busy MICROSECONDS    from now on, a thread keeps 200 such spinning kernels queued; each counts when it ends
//   memory               answers the MiB in use on the GPU, by all its processes
//   count                answers how many `eager`, `graph` and `busy` kernels have run, as the GPU counted them
//   exit CODE
#include <cuda_runtime.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <iostream>
#include <sstream>
#include <string>
#include <thread>
#include <vector>

#define CHECK(call)                                                  \
  if (cudaError_t error = (call); error != cudaSuccess) {            \
    std::cerr << #call << ": " << cudaGetErrorString(error) << '\n'; \
    std::exit(1);                                                    \
  }

__global__ void eager_kernel(int* count) { ++*count; }
__global__ void graph_kernel(int* count) { ++*count; }

// These touch no memory, so that many can run side by side.
__global__ void thread_kernel() {}
__global__ void node_kernel() {}
__global__ void noise_kernel() {}

__global__ void spin_kernel(int64_t duration_ns, int* count = nullptr) {
  int64_t start_ns, now_ns;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start_ns));
  do {
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now_ns));
  } while (now_ns - start_ns < duration_ns);
  if (count != nullptr) ++*count;
}

namespace {

constexpr int kBufferBytes = 4096;
constexpr int kPairRepeats = 21;

cudaStream_t first, second;
int* count;
char* buffer;
std::atomic<bool> ending{false};
std::vector<std::thread>& background = *new std::vector<std::thread>;  // Not destroyed by `exit`.

cudaStream_t NewStream() {
  cudaStream_t stream;
  CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return stream;
}

// A stream, and a graph of `nodes` kernels in `branches` chains. Making it captures no stream.
struct Lane {
  Lane(void (*kernel)(), int nodes, int branches = 1) {
    cudaGraph_t source;
    CHECK(cudaGraphCreate(&source, 0));
    cudaKernelNodeParams parameters = {};
    parameters.func = reinterpret_cast<void*>(kernel);
    parameters.gridDim = parameters.blockDim = dim3(1);
    std::vector<cudaGraphNode_t> made(nodes);
    for (int i = 0; i < nodes; ++i) {
      const cudaGraphNode_t* before = i < branches ? nullptr : &made[i - branches];
      CHECK(cudaGraphAddKernelNode(&made[i], source, before, before != nullptr, &parameters));
    }
    CHECK(cudaGraphInstantiateWithFlags(&graph, source, 0));
  }

  cudaStream_t stream = NewStream();
  cudaGraphExec_t graph;
};

void OnEachLane(const std::vector<Lane>& lanes, const std::function<void(const Lane&)>& work) {
  std::vector<std::thread> threads;
  for (const Lane& lane : lanes) {
    threads.emplace_back([&work, lane] {
      work(lane);
      CHECK(cudaStreamSynchronize(lane.stream));
    });
  }
  for (std::thread& thread : threads) thread.join();
}

std::vector<Lane> FourLanes(int nodes, int branches) {
  std::vector<Lane> lanes;
  for (int i = 0; i < 4; ++i) lanes.emplace_back(node_kernel, nodes, branches);
  return lanes;
}

void LaunchFromThreads(int times) {
  static const std::vector<Lane> lanes = FourLanes(10, 1);
  OnEachLane(lanes, [&](const Lane& lane) {
    for (int i = 0; i < times; ++i) {
      thread_kernel<<<1, 1, 0, lane.stream>>>();
      CHECK(cudaGraphLaunch(lane.graph, lane.stream));
    }
  });
}

void Flood(int thousands) {
  static const std::vector<Lane> lanes = FourLanes(1000, 2);
  OnEachLane(lanes, [&](const Lane& lane) {
    for (int i = 1; i <= thousands / 4; ++i) {
      CHECK(cudaGraphLaunch(lane.graph, lane.stream));
      if (i % 4 == 0) CHECK(cudaStreamSynchronize(lane.stream));
    }
  });
}

void MakeNoise() {
  for (int i = 0; i < 3; ++i) {
    background.emplace_back([lane = Lane(noise_kernel, 5)] {
      for (; !ending; std::this_thread::sleep_for(std::chrono::microseconds(200))) {
        for (int launch = 0; launch < 20; ++launch) noise_kernel<<<1, 1, 0, lane.stream>>>();
        CHECK(cudaGraphLaunch(lane.graph, lane.stream));
        CHECK(cudaStreamSynchronize(lane.stream));
      }
    });
  }
}

void LaunchAndWait(void (*kernel)(), int times, cudaStream_t stream) {
  for (int i = 0; i < times; ++i) kernel<<<1, 1, 0, stream>>>();
  CHECK(cudaStreamSynchronize(stream));
}

void LaunchFromWorkers(int times) {
  static const cudaStream_t streams[] = {NewStream(), NewStream(), NewStream(), NewStream()};
  std::vector<std::thread> threads;
  for (cudaStream_t stream : streams) threads.emplace_back(LaunchAndWait, thread_kernel, times, stream);
  for (std::thread& thread : threads) thread.join();
}

void MakeBursts() {
  for (int pause_ms : {3, 4, 5}) {
    background.emplace_back([pause_ms, stream = NewStream()] {
      for (; !ending; std::this_thread::sleep_for(std::chrono::milliseconds(pause_ms))) {
        LaunchAndWait(noise_kernel, 20, stream);
      }
    });
  }
}

void KeepBusy(int64_t duration_ns) {
  background.emplace_back([duration_ns, stream = NewStream()] {
    const volatile int& done = *count;
    for (int launched = done; !ending; std::this_thread::sleep_for(std::chrono::milliseconds(1))) {
      for (; launched - done < 200; ++launched) spin_kernel<<<1, 1, 0, stream>>>(duration_ns, count);
    }
  });
}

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
  } else if (command == "threads") {
    LaunchFromThreads(n);
  } else if (command == "flood") {
    Flood(n);
  } else if (command == "noise") {
    MakeNoise();
  } else if (command == "workers") {
    LaunchFromWorkers(n);
  } else if (command == "bursts") {
    MakeBursts();
  } else if (command == "sync") {
    CHECK(cudaDeviceSynchronize());
  } else if (command == "busy") {
    KeepBusy(n * 1000);
  } else if (command == "memory") {
    size_t free_bytes, total_bytes;
    CHECK(cudaMemGetInfo(&free_bytes, &total_bytes));
    answer = std::to_string((total_bytes - free_bytes) >> 20);
  } else if (command == "count") {
    answer = std::to_string(*count);
  } else if (command == "exit") {
    std::exit(n);
  } else {
    std::cerr << "unknown command: " << line << '\n';
    std::exit(2);
  }
  CHECK(cudaGetLastError());
  if (background.empty()) CHECK(cudaDeviceSynchronize());
  std::cout << "done " << answer << std::endl;
}

}  // namespace

int main(int argc, char** argv) {
  first = NewStream();
  second = NewStream();
  CHECK(cudaMalloc(&buffer, 2 * kBufferBytes));
  // In host memory, so that setting and reading it are no work for the GPU.
  CHECK(cudaMallocHost(&count, sizeof(*count)));
  *count = 0;
  for (int i = 1; i < argc; ++i) Execute(argv[i]);
  for (std::string line; argc == 1 && std::getline(std::cin, line);) Execute(line);
  ending = true;
  for (std::thread& thread : background) thread.join();
  CHECK(cudaDeviceSynchronize());
}
