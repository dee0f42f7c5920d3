// A job on the fake libraries that does what it is told to. Its script is its arguments or, without any, its input.
// A line holds commands with ";" between. After each line it waits for the GPU and prints "done" and any answer.
// FAKE_BEFORE_INIT is a line that comes before cuInit.
//
//   eager N, copy N, memset N        N of each, a microsecond long
//   kernel NAME MICROSECONDS STREAM  NAME in hex if it begins with "0x"; a negative time never ends
//   graph NODES REPLAYS              captures and replays a graph of kernels
//   capture, end-capture, replay N   the same for any commands
//   comm HASH RANK SIZE [network|busy-network|symmetric|copy-engine] [nonblocking], destroy HASH
//   split PARENT HASH RANK SIZE ...  the same from another communicator
//   transport HASH network|nvlink    for that communicator's later calls
//   group start|end|simulate         around several nccl commands
//   nccl HASH MICROSECONDS FUNCTION:COUNT[:PEER[:TYPE]]...   one group, one kernel
//   push NAME, pop                   NVTX ranges
//   repeat N COMMAND, threads N COMMAND, background COMMAND (over and over, until the process ends)
//   autograd COMMAND                 on a new thread named as PyTorch's is
//   fork N                           children that exit at once; answers how many did so with code 0
//   spawn N COMMAND                  new processes of this program, one after another; answers likewise
//   exec COMMAND                     becomes such a process
//   device N                         for this thread; each GPU has its own communicators
//   gpu N COMMAND                    on a new thread of that GPU, as XLA has one for each
//   tolist FILE                      a copy that blocks its thread until the file exists
//   spin MICROSECONDS                takes this much of its thread's CPU time
//   load PATH                        loads a library, for all to see
//   call FUNCTION                    one that such a library has; answers the text that it returns
//   cupti                            answers "absent", "untouched", "idle", "in-use" or "detached"
//   sync, exit CODE, _exit CODE, abort
#include <cuda.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <nvtx3/nvToolsExt.h>
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <functional>
#include <iostream>
#include <map>
#include <sstream>
#include <string>
#include <thread>
#include <vector>

#include "tests/fakes/collectives.h"
#include "tests/fakes/gpu.h"

namespace fake {
namespace {

using Words = std::istringstream;

// Threads in the background use these two until the very end.
// Of equal hashes, commands mean the latest.
auto& communicators = *new std::map<std::pair<CUdevice, uint64_t>, std::vector<Communicator*>>;
std::string& answer = *new std::string;

void Execute(const std::string& command);

std::pair<CUdevice, uint64_t> OnThisGpu(uint64_t hash) {
  CUdevice device = 0;
  cuCtxGetDevice(&device);
  return {device, hash};
}

template <typename T = int64_t>
T Next(Words& words) {
  T value{};
  words >> value;
  return value;
}

std::string Rest(Words& words) {
  std::string rest;
  std::getline(words >> std::ws, rest);
  return rest;
}

int64_t NextDurationNs(Words& words) {
  const int64_t microseconds = Next(words);
  return microseconds < 0 ? kNever : microseconds * 1000;
}

std::string NextName(Words& words) {
  auto word = Next<std::string>(words);
  if (!word.starts_with("0x")) return word;
  std::string name;
  for (size_t i = 2; i < word.size(); i += 2) name += static_cast<char>(std::stoi(word.substr(i, 2), nullptr, 16));
  return name;
}

void Repeat(int64_t times, const std::function<void()>& action) {
  for (int64_t i = 0; i < times; ++i) action();
}

void LaunchMany(int64_t times, const Work& work) {
  Repeat(times, [&] { Launch(work); });
}

void Graph(Words& words) {
  BeginCapture();
  LaunchMany(Next(words), {.name = "_Z12graph_kernelPi"});
  EndCaptureAndInstantiate();
  Repeat(Next(words), ReplayGraph);
}

void Comm(Words& words) {
  const int64_t hash = Next(words), rank = Next(words), size = Next(words);
  communicators[OnThisGpu(hash)].push_back(CreateCommunicator(hash, rank, size, Rest(words)));
}

void Split(Words& words) {
  Communicator* parent = communicators.at(OnThisGpu(Next(words))).back();
  const int64_t hash = Next(words), rank = Next(words), size = Next(words);
  communicators[OnThisGpu(hash)].push_back(CreateCommunicator(hash, rank, size, Rest(words), parent));
}

void ChangeTransport(Words& words) {
  Communicator* communicator = communicators.at(OnThisGpu(Next(words))).back();
  SetTransport(communicator, Rest(words) == "network" ? Transport::kNetwork : Transport::kNvlink);
}

void Nccl(Words& words) {
  Communicator* communicator = communicators.at(OnThisGpu(Next(words))).back();
  const int64_t duration_ns = NextDurationNs(words);
  std::vector<Task> tasks;
  for (std::string word; words >> word;) {
    std::replace(word.begin(), word.end(), ':', ' ');
    Task& task = tasks.emplace_back();
    Words(word) >> task.function >> task.count >> task.peer >> task.type;
  }
  RunGroup(communicator, tasks, duration_ns);
}

void RepeatCommand(Words& words) {
  const int64_t times = Next(words);
  Repeat(times, [command = Rest(words)] { Execute(command); });
}

void Threads(Words& words) {
  std::vector<std::jthread> threads(Next(words));
  const std::string command = Rest(words);
  for (std::jthread& thread : threads) thread = std::jthread(Execute, command);
}

void Background(Words& words) {
  std::thread([command = Rest(words)] {
    for (;; std::this_thread::sleep_for(std::chrono::microseconds(200))) Execute(command);
  }).detach();
}

void Spin(Words& words) {
  const auto cpu_ns = [] {
    timespec time{};
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return time.tv_sec * 1'000'000'000 + time.tv_nsec;
  };
  for (const int64_t until_ns = cpu_ns() + NextDurationNs(words); cpu_ns() < until_ns;) continue;
}

void Autograd(Words& words) {
  std::thread([&] {
    pthread_setname_np(pthread_self(), "pt_autograd_0");
    Execute(Rest(words));
  }).join();
}

void OnGpuThread(Words& words) {
  std::thread([&] {
    SetDevice(Next(words));
    Execute(Rest(words));
  }).join();
}

// `child` does not return.
void RunChildren(int64_t count, const std::function<void()>& child) {
  int clean = 0;
  Repeat(count, [&] {
    const pid_t pid = fork();
    if (pid == 0) child();
    int status = -1;
    waitpid(pid, &status, 0);
    clean += status == 0;
  });
  answer = std::to_string(clean);
}

void Fork(Words& words) {
  RunChildren(Next(words), [] {
    nvtxRangePushA("in a child");
    nvtxRangePop();
    std::exit(0);
  });
}

[[noreturn]] void Become(const std::string& command) {
  execl("/proc/self/exe", "fake_job", command.c_str(), nullptr);
  _exit(127);
}

void Spawn(Words& words) {
  const int64_t count = Next(words);
  RunChildren(count, [command = Rest(words)] {
    dup2(open("/dev/null", O_WRONLY), STDOUT_FILENO);
    Become(command);
  });
}

void CallFunction(Words& words) {
  answer = reinterpret_cast<const char* (*)()>(dlsym(RTLD_DEFAULT, Rest(words).c_str()))();
}

void CuptiState(Words& /*words*/) {
  void* cupti = dlopen("libcupti.so.13", RTLD_NOW | RTLD_NOLOAD);
  answer = cupti == nullptr ? "absent" : reinterpret_cast<const char* (*)()>(dlsym(cupti, "FakeCuptiState"))();
}

void Execute(const std::string& command) {
  static const auto& commands = *new std::map<std::string, void (*)(Words&)>{
      {"eager", [](Words& w) { LaunchMany(Next(w), {.name = "_Z12eager_kernelPi"}); }},
      {"copy", [](Words& w) { LaunchMany(Next(w), {WorkKind::kCopy}); }},
      {"memset", [](Words& w) { LaunchMany(Next(w), {WorkKind::kMemset}); }},
      {"kernel",
       [](Words& w) {
         Launch({WorkKind::kKernel, NextName(w), NextDurationNs(w), Next<uint32_t>(w)});
       }},
      {"graph", Graph},
      {"capture", [](Words&) { BeginCapture(); }},
      {"end-capture", [](Words&) { EndCaptureAndInstantiate(); }},
      {"replay", [](Words& w) { Repeat(Next(w), ReplayGraph); }},
      {"comm", Comm},
      {"split", Split},
      {"transport", ChangeTransport},
      {"group", [](Words& w) { MarkGroup(Rest(w)); }},
      {"destroy", [](Words& w) { DestroyCommunicator(communicators.at(OnThisGpu(Next(w))).back()); }},
      {"nccl", Nccl},
      {"push", [](Words& w) { nvtxRangePushA(NextName(w).c_str()); }},
      {"pop", [](Words&) { nvtxRangePop(); }},
      {"repeat", RepeatCommand},
      {"threads", Threads},
      {"background", Background},
      {"autograd", Autograd},
      {"spin", Spin},
      {"fork", Fork},
      {"load", [](Words& w) { answer = dlopen(Rest(w).c_str(), RTLD_NOW | RTLD_GLOBAL) != nullptr ? "" : dlerror(); }},
      {"call", CallFunction},
      {"spawn", Spawn},
      {"exec", [](Words& w) { Become(Rest(w)); }},
      {"device", [](Words& w) { SetDevice(Next(w)); }},
      {"gpu", OnGpuThread},
      {"tolist", [](Words& w) { CopyToHost(Rest(w)); }},
      {"cupti", CuptiState},
      {"sync", [](Words&) { Synchronize(); }},
      {"exit", [](Words& w) { std::exit(Next(w)); }},
      {"abort", [](Words&) { std::abort(); }},
      {"_exit", [](Words& w) { _exit(Next(w)); }},
  };
  Words words(command);
  const auto found = commands.find(Next<std::string>(words));
  if (found == commands.end()) {
    std::cerr << "unknown command: " << command << '\n';
    _exit(2);
  }
  found->second(words);
}

void ExecuteLine(const std::string& line) {
  answer.clear();
  Words commands(line);
  for (std::string command; std::getline(commands, command, ';');) Execute(command);
  if (!IsCapturing()) Synchronize();
  std::cout << "done " << answer << std::endl;
}

}  // namespace
}  // namespace fake

#ifdef NDTRACE_SANITIZED
// In a forked child, all that the parent's other threads held looks leaked.
static const pid_t first_process = getpid();
extern "C" [[gnu::visibility("default")]] int __lsan_is_turned_off() { return getpid() != first_process; }
#endif

// For python_job.py.
extern "C" void FakeExecute(const char* line) {
  fake::Words commands(line);
  for (std::string command; std::getline(commands, command, ';');) fake::Execute(command);
}

int main(int argc, char** argv) {
  if (const char* early = std::getenv("FAKE_BEFORE_INIT")) fake::ExecuteLine(early);
  if (cuInit(0) != CUDA_SUCCESS) return 1;
  for (int i = 1; i < argc; ++i) fake::ExecuteLine(argv[i]);
  for (std::string line; argc == 1 && std::getline(std::cin, line);) fake::ExecuteLine(line);
}
