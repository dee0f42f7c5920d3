#include "daemon/timeline/matching/collective_key.h"

#include "base/hash.h"

namespace ndtrace {

uint64_t CollectiveKey::id() const { return MixBits(series, sequence) | 1; }

const CollectiveKey* CollectiveKeyMaker::Of(const SpanOperation& operation) {
  const std::tuple kind(operation.communicator, operation.lane, operation.peer, operation.function);
  const uint32_t place =
      13 * operation.communicator + 7 * operation.lane + 2 * static_cast<uint32_t>(operation.peer) + operation.function;
  last_ = &remembered_[place % remembered_.size()];
  if (last_->kind != kind) {
    last_->kind = kind;
    last_->keyed = MakeKey(operation, last_->key, last_->peer);
  }
  last_->key.sequence = operation.sequence;
  return last_->keyed ? &last_->key : nullptr;
}

bool CollectiveKeyMaker::MakeKey(const SpanOperation& operation, CollectiveKey& key, GlobalRank& peer) const {
  const auto found = rank_.group_of.find(operation.communicator);
  const bool known = found != rank_.group_of.end();
  key = {known ? found->second : -1, 0, 0, false, NeedsEveryRank(operation.function)};
  peer = known ? job_.groups[key.group].member(operation.peer_rank()) : kNoRank;
  if (!known || operation.lane == SpanOperation::kUnnumbered) return false;
  uint64_t function = operation.function, pair = 0;
  if (IsPointToPoint(operation.function)) {
    if (peer < 0 || peer == rank_.rank) return false;
    key.is_source = function == pb::FUNCTION_SEND;
    key.depends = !key.is_source;
    function = pb::FUNCTION_SEND;
    pair = key.is_source ? uint64_t{1} * rank_.rank << 32 | peer : uint64_t{1} * peer << 32 | rank_.rank;
  } else if (function == pb::FUNCTION_BROADCAST) {
    key.is_source = peer == rank_.rank;
    key.depends = !key.is_source;
  } else if (function == pb::FUNCTION_REDUCE) {
    key.depends = peer == rank_.rank;
  }
  key.series = MixBits(MixBits(MixBits(1, key.group), function << 32 | operation.lane), pair);
  return true;
}

}  // namespace ndtrace
