#include "agent/nccl/communicator.h"

#include <cstdlib>
#include <cstring>
#include <memory>
#include <new>
#include <utility>

#include "absl/hash/hash.h"
#include "agent/core/driver.h"
#include "agent/core/environment.h"
#include "agent/core/journal.h"
#include "base/limits.h"

namespace ndtrace::nccl {
namespace {

constinit std::atomic<uint32_t> communicator_count{0};
constinit std::atomic<Communicator*> newest_communicator{nullptr};

size_t SignatureOf(const Operation& operation) {
  return absl::HashOf(operation.function, operation.bytes, operation.peer);
}

}  // namespace

Communicator* Communicator::Create(int most_ranks, bool wrapped) {
  std::unique_ptr<Communicator> communicator(new (std::nothrow) Communicator);
  if (!communicator || most_ranks < 0 || most_ranks > kMaxRanks) return nullptr;
  communicator->most_ranks_ = most_ranks > 0 ? most_ranks : kMaxRanks;
  communicator->peers_ = static_cast<PeerCounts*>(std::calloc(communicator->most_ranks_, sizeof(PeerCounts)));
  if (communicator->peers_ == nullptr) return nullptr;
  communicator->id_ = communicator_count.fetch_add(1, std::memory_order_relaxed) + 1;
  communicator->wrapped_ = wrapped;
  communicator->creating_device_ = CurrentDevice();
  const LauncherRank launcher = ReadLauncherRank();
  communicator->global_rank_ = launcher.rank;
  communicator->world_size_ = launcher.world_size;
  communicator->older_ = newest_communicator.exchange(communicator.get());
  return communicator.release();
}

void Communicator::Close() { std::free(std::exchange(peers_, nullptr)); }

void Communicator::Announce(uint64_t hash, int rank, int size, int device, const char* name) {
  if (announced() || rank < 0 || rank >= kMaxRanks) return;
  size_.store(size, std::memory_order_relaxed);
  CommunicatorInfo note{id_, hash, rank, size, device, global_rank_, world_size_, {}};
  if (name != nullptr) std::memcpy(note.name, name, strnlen(name, sizeof note.name));
  announced_.store(journal.communicators.TryPush(note), std::memory_order_release);
}

std::atomic<uint64_t>* Communicator::CountOf(Lane lane, const Operation& operation) {
  if (!IsPointToPoint(operation.function)) return &collectives_[lane][operation.function];
  if (peers_ == nullptr || operation.peer < 0 || operation.peer >= most_ranks_) return nullptr;
  PeerCounts& peer = peers_[operation.peer];
  return operation.function == pb::FUNCTION_SEND ? &peer.sends[lane] : &peer.receives[lane];
}

uint64_t Communicator::NextSequence(Lane lane, const Operation& operation) {
  std::atomic<uint64_t>* count = CountOf(lane, operation);
  return count != nullptr ? count->fetch_add(1, std::memory_order_relaxed) : 0;
}

bool Communicator::HasCounted(Lane lane, const Operation& operation) {
  const std::atomic<uint64_t>* count = CountOf(lane, operation);
  return count != nullptr && count->load(std::memory_order_relaxed) != 0;
}

void Communicator::NoteCaptured(const Operation& operation) {
  const size_t bit = SignatureOf(operation);
  captured_[bit / 64 % kCapturedWords].fetch_or(uint64_t{1} << bit % 64, std::memory_order_relaxed);
}

bool Communicator::MayHaveBeenCaptured(const Operation& operation) const {
  const size_t bit = SignatureOf(operation);
  return (captured_[bit / 64 % kCapturedWords].load(std::memory_order_relaxed) >> bit % 64 & 1) != 0;
}

}  // namespace ndtrace::nccl
