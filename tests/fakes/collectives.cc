#include "tests/fakes/collectives.h"

#include <dlfcn.h>

#include <cstdlib>
#include <cstring>

namespace fake {
namespace {

const bool by_dlsym = std::getenv("FAKE_NCCL_BY_DLSYM") != nullptr;

void* LookUp(const char* name) { return dlsym(dlopen("libnccl.so.2", RTLD_NOW), name); }

// The function's address is not taken, so that the linker gives it the kind of slot that the build asks for.
#define NCCL(function, ...) \
  (by_dlsym ? reinterpret_cast<decltype(&(function))>(LookUp(#function))(__VA_ARGS__) : function(__VA_ARGS__))

void Enqueue(Communicator* communicator, const Task& task, Stream* stream) {
  const int type = task.type == "ncclFloat32" ? 7 : 9, sum = 0;
  const auto& [function, count, peer, type_name] = task;
  if (function == "AllReduce") NCCL(ncclAllReduce, nullptr, nullptr, count, type, sum, communicator, stream);
  if (function == "ReduceScatter") NCCL(ncclReduceScatter, nullptr, nullptr, count, type, sum, communicator, stream);
  if (function == "AllGather") NCCL(ncclAllGather, nullptr, nullptr, count, type, communicator, stream);
  if (function == "Reduce") NCCL(ncclReduce, nullptr, nullptr, count, type, sum, peer, communicator, stream);
  if (function == "Broadcast") NCCL(ncclBroadcast, nullptr, nullptr, count, type, peer, communicator, stream);
  if (function == "AlltoAll") NCCL(ncclAlltoAll, nullptr, nullptr, count, type, communicator, stream);
  if (function == "Send") NCCL(ncclSend, nullptr, count, type, peer, communicator, stream);
  if (function == "Recv") NCCL(ncclRecv, nullptr, count, type, peer, communicator, stream);
  if (function == "PutSignal")
    NCCL(ncclPutSignal, nullptr, count, type, peer, nullptr, 0, 0, 0, 0, communicator, stream);
}

}  // namespace

Communicator* CreateCommunicator(uint64_t hash, int rank, int size, const std::string& options, Communicator* parent) {
  const auto has = [&](const char* word) { return options.find(word) != std::string::npos; };
  Config config{.hash = hash, .size = size, .blocking = !has("nonblocking")};
  if (has("network")) config.transport = has("busy-network") ? Transport::kBusyNetwork : Transport::kNetwork;
  if (has("symmetric")) config.transport = Transport::kSymmetric;
  if (has("copy-engine")) config.transport = Transport::kCopyEngine;
  Communicator* made = nullptr;
  if (parent == nullptr) {
    UniqueId id{};
    std::memcpy(id.bytes, &hash, sizeof hash);
    NCCL(ncclCommInitRankConfig, &made, size, id, rank, &config);
  } else {
    NCCL(ncclCommSplit, parent, static_cast<int>(hash), rank, &made, &config);
  }
  int state = 0;
  while (made == nullptr) NCCL(ncclCommGetAsyncError, parent, &state);
  NCCL(ncclCommGetAsyncError, made, &state);
  return made;
}

void DestroyCommunicator(Communicator* communicator) { NCCL(ncclCommDestroy, communicator); }

void MarkGroup(const std::string& edge) {
  if (edge == "start") NCCL(ncclGroupStart);
  if (edge == "end") NCCL(ncclGroupEnd);
  if (edge == "simulate") NCCL(ncclGroupSimulateEnd, nullptr);
}

void RunGroup(Communicator* communicator, const std::vector<Task>& tasks, int64_t duration_ns) {
  Stream stream{duration_ns};
  if (tasks.size() > 1) MarkGroup("start");
  for (const Task& task : tasks) Enqueue(communicator, task, &stream);
  if (tasks.size() > 1) MarkGroup("end");
}

}  // namespace fake
