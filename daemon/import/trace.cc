#include "daemon/import/trace.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "base/limits.h"
#include "daemon/import/json/json.h"

namespace ndtrace {

uint32_t NameTable::Id(std::string_view name, CountedNotes& notes) {
  if (name.size() > kMaxNameBytes) {
    ++notes["name(s) of more than 16 KiB were shortened"];
    name = name.substr(0, kMaxNameBytes);
  }
  if (const auto found = ids_.find(absl::string_view(name.data(), name.size())); found != ids_.end()) {
    return found->second;
  }
  if (names_.size() == kMaxNames || bytes_ + name.size() > kMaxNameTableBytes) {
    ++notes["event(s) have no name, since their rank has too many different ones"];
    return 0;
  }
  bytes_ += name.size();
  ids_.emplace(name, names_.size());
  names_.emplace_back(name);
  return names_.size() - 1;
}

uint32_t AddCommunicator(RankCalls& rank, std::string_view key, std::string_view name,
                         const std::vector<GlobalRank>& members) {
  constexpr size_t kMaxGroupNameBytes = 200;
  // FNV-1a, so that a trace imports with the same hashes every time.
  uint64_t hash = 0xcbf29ce484222325;
  const auto mix = [&](uint32_t value) { hash = (hash ^ value) * 0x100000001b3; };
  for (const unsigned char c : key) mix(c);
  mix(UINT32_MAX);
  for (const int member : members) mix(member);

  pb::Communicator& communicator = rank.communicators.emplace_back();
  communicator.set_id(rank.communicators.size());
  communicator.set_hash(hash);
  communicator.set_name(std::string(name.substr(0, kMaxGroupNameBytes)));
  communicator.set_size(members.size());
  communicator.set_rank(std::ranges::find(members, GlobalRank{rank.process.rank()}) - members.begin());
  communicator.mutable_members()->Assign(members.begin(), members.end());
  return communicator.id();
}

std::optional<int64_t> RankInName(std::string_view file_name) {
  const std::string lower = absl::AsciiStrToLower(std::string(file_name));
  for (const std::string_view word : {"rank", "worker"}) {
    for (size_t at = lower.find(word); at != std::string::npos; at = lower.find(word, at + 1)) {
      std::string_view rest = lower;
      rest.remove_prefix(at + word.size());
      if (rest.find_first_of("_-= ") == 0) rest.remove_prefix(1);
      if (const std::optional<int64_t> rank = JsonText{rest.substr(0, rest.find_first_not_of("0123456789"))}.Integer())
        return rank;
    }
  }
  return std::nullopt;
}

absl::Status CheckRank(int64_t rank) {
  if (rank >= 0 && rank < kMaxRanks) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrCat("has a rank ", rank, ", and ranks must lie between 0 and ", kMaxRanks - 1));
}

}  // namespace ndtrace
