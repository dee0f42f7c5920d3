#include "daemon/timeline/matching/collective_key.h"

#include "base/hash.h"

namespace ndtrace {

uint64_t CollectiveKey::id() const { return MixBits(series, sequence) | 1; }

const CollectiveKey* CollectiveKeyMaker::Of(const SpanOperation& operation) {
  const std::tuple kind(operation.communicator, operation.lane, operation.peer, operation.function);
  if (kind_ != kind) {
    kind_ = kind;
    keyed_ = MakeKey(operation);
  }
  key_.sequence = operation.sequence;
  return keyed_ ? &key_ : nullptr;
}

bool CollectiveKeyMaker::MakeKey(const SpanOperation& operation) {
  const auto found = rank_.group_of.find(operation.communicator);
  const bool known = found != rank_.group_of.end();
  key_ = {known ? found->second : -1, 0, 0, false, NeedsEveryRank(operation.function)};
  peer_ = known ? job_.groups[key_.group].member(operation.peer_rank()) : kNoRank;
  if (!known || operation.lane == SpanOperation::kUnnumbered) return false;
  uint64_t function = operation.function, pair = 0;
  if (IsPointToPoint(operation.function)) {
    if (peer_ < 0 || peer_ == rank_.rank) return false;
    key_.is_source = function == pb::FUNCTION_SEND;
    key_.depends = !key_.is_source;
    function = pb::FUNCTION_SEND;
    pair = key_.is_source ? uint64_t{1} * rank_.rank << 32 | peer_ : uint64_t{1} * peer_ << 32 | rank_.rank;
  } else if (function == pb::FUNCTION_BROADCAST) {
    key_.is_source = peer_ == rank_.rank;
    key_.depends = !key_.is_source;
  } else if (function == pb::FUNCTION_REDUCE) {
    key_.depends = peer_ == rank_.rank;
  }
  key_.series = MixBits(MixBits(MixBits(1, key_.group), function << 32 | operation.lane), pair);
  return true;
}

}  // namespace ndtrace
