// Launches empty kernels, as its input's lines tell it to. Each is answered with a line that begins with "done".
//
//   time           answers the median nanoseconds of a launch
//   profile        answers, as JSON, how many samples of the launching thread fell into each library
//   call FUNCTION  one of the library named by the first argument; answers its result
#include <cuda_runtime.h>
#include <dlfcn.h>
#include <ucontext.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <ctime>
#include <filesystem>
#include <iostream>
#include <map>
#include <sstream>
#include <string>
#include <vector>

__global__ void empty_kernel() {}

namespace {

using Clock = std::chrono::steady_clock;

constexpr int kMaxSamples = 1 << 16;
void* samples[kMaxSamples];
volatile int sample_count = 0;
volatile bool launching = false;

double SecondsSince(Clock::time_point began) { return std::chrono::duration<double>(Clock::now() - began).count(); }

// In batches that fit CUDA's queue, so that the GPU's own pace does not count.
double LaunchNs() {
  constexpr int kBatch = 200;
  std::vector<double> times(500);
  for (double& time : times) {
    const auto began = Clock::now();
    launching = true;
    for (int i = 0; i < kBatch; ++i) empty_kernel<<<1, 1>>>();
    launching = false;
    time = SecondsSince(began) * 1e9 / kBatch;
    cudaDeviceSynchronize();
  }
  std::sort(times.begin(), times.end());
  return times[times.size() / 2];
}

std::string Profile() {
  struct sigaction action = {};
  action.sa_flags = SA_SIGINFO | SA_RESTART;
  action.sa_sigaction = [](int, siginfo_t*, void* context) {
    if (!launching || sample_count == kMaxSamples) return;
    samples[sample_count++] = reinterpret_cast<void*>(static_cast<ucontext_t*>(context)->uc_mcontext.gregs[REG_RIP]);
  };
  sigaction(SIGPROF, &action, nullptr);
  sigevent event = {};
  event.sigev_notify = SIGEV_THREAD_ID;
  event.sigev_signo = SIGPROF;
  event._sigev_un._tid = gettid();
  timer_t timer;
  timer_create(CLOCK_MONOTONIC, &event, &timer);
  const itimerspec period = {{0, 200'000}, {0, 200'000}};
  sample_count = 0;
  timer_settime(timer, 0, &period, nullptr);
  for (int i = 0; i < 2; ++i) LaunchNs();
  timer_delete(timer);
  std::map<std::string, int> counts;
  for (int i = 0; i < sample_count; ++i) {
    Dl_info found = {};
    const std::string name = dladdr(samples[i], &found) ? std::filesystem::path(found.dli_fname).filename() : "other";
    ++counts[name.substr(0, name.find('.'))];
  }
  std::string text;
  for (const auto& [name, count] : counts)
    text += (text.empty() ? "{\"" : ",\"") + name + "\":" + std::to_string(count);
  return text + "}";
}

}  // namespace

int main(int argc, char** argv) {
  void* const library = argc > 1 ? dlopen(argv[1], RTLD_NOW) : nullptr;
  LaunchNs();
  for (std::string line, command, first; std::getline(std::cin, line);) {
    std::istringstream(line) >> command >> first;
    std::string answer;
    if (command == "time") answer = std::to_string(LaunchNs());
    if (command == "profile") answer = Profile();
    if (command == "call") answer = std::to_string(reinterpret_cast<int (*)()>(dlsym(library, first.c_str()))());
    if (const cudaError_t error = cudaGetLastError()) return std::cerr << cudaGetErrorString(error) << '\n', 1;
    std::cout << "done " << answer << std::endl;
  }
}
