#include "daemon/cluster/addresses.h"

#include <arpa/inet.h>
#include <netdb.h>

#include <algorithm>
#include <atomic>
#include <future>
#include <memory>
#include <set>
#include <thread>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace ndtrace {
namespace {

// A look-up cannot be cancelled, so its thread may outlive the request.
constexpr size_t kThreadsForALookUp = 16;
constexpr int kMaxLookUpThreads = 256;
std::atomic<int> look_up_threads = 0;

Addresses LookUp(const std::string& name, int flags) {
  const addrinfo hints{.ai_flags = flags, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(name.c_str(), nullptr, &hints, &found); error != 0) {
    return absl::NotFoundError(absl::StrCat("its name has no address (", gai_strerror(error), ")"));
  }
  std::set<std::string> ipv4, ipv6;
  for (const addrinfo* each = found; each != nullptr; each = each->ai_next) {
    std::array<char, NI_MAXHOST> text{};
    if (getnameinfo(each->ai_addr, each->ai_addrlen, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST) != 0)
      continue;
    (each->ai_family == AF_INET ? ipv4 : ipv6).insert(text.data());
  }
  freeaddrinfo(found);
  const std::set<std::string>& chosen = ipv4.empty() ? ipv6 : ipv4;
  return std::vector(chosen.begin(), chosen.end());
}

// Threads take the names in turn.
struct LookUps {
  std::vector<std::pair<std::string, std::promise<Addresses>>> names;
  std::atomic<size_t> next = 0;

  void Work() {
    for (size_t i = next++; i < names.size(); i = next++) names[i].second.set_value(LookUp(names[i].first, 0));
    --look_up_threads;
  }
};

}  // namespace

absl::StatusOr<Subnet> Subnet::Parse(const std::string& text) {
  const std::vector<std::string> fields = absl::StrSplit(text, absl::MaxSplits('/', 1));
  Subnet subnet;
  subnet.ipv6_ = text.find(':') != std::string::npos;
  const int all_bits = subnet.bits_ = subnet.ipv6_ ? 128 : 32;
  if (inet_pton(subnet.ipv6_ ? AF_INET6 : AF_INET, fields[0].c_str(), subnet.bytes_.data()) != 1 ||
      (fields.size() == 2 && !absl::SimpleAtoi(fields[1], &subnet.bits_)) || subnet.bits_ < 0 ||
      subnet.bits_ > all_bits) {
    return absl::InvalidArgumentError(absl::StrCat("'", text, "' is no subnet; write one as 10.1.0.0/16"));
  }
  return subnet;
}

bool Subnet::Contains(const std::string& ip) const {
  const absl::StatusOr<Subnet> other = Parse(ip);
  if (!other.ok() || other->ipv6_ != ipv6_) return false;
  for (int bit = 0; bit < bits_; ++bit) {
    if (((bytes_[bit / 8] ^ other->bytes_[bit / 8]) & (0x80 >> bit % 8)) != 0) return false;
  }
  return true;
}

bool IsLoopback(const std::string& ip) {
  return Subnet::Parse("127.0.0.0/8")->Contains(ip) || Subnet::Parse("::1")->Contains(ip);
}

std::vector<Addresses> ResolveNames(const std::vector<std::string>& names, int64_t timeout_ns) {
  const auto shared = std::make_shared<LookUps>();
  std::vector<Addresses> results;
  std::vector<std::pair<size_t, std::future<Addresses>>> pending;
  for (const std::string& name : names) {
    if (results.emplace_back(LookUp(name, AI_NUMERICHOST)).ok()) continue;
    results.back() = absl::DeadlineExceededError("its name was not resolved in time");
    pending.emplace_back(results.size() - 1,
                         shared->names.emplace_back(name, std::promise<Addresses>()).second.get_future());
  }
  for (size_t i = 0; i < std::min(pending.size(), kThreadsForALookUp) && look_up_threads < kMaxLookUpThreads; ++i) {
    ++look_up_threads;
    std::thread([shared] { shared->Work(); }).detach();
  }
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::nanoseconds(timeout_ns);
  for (auto& [index, addresses] : pending) {
    if (addresses.wait_until(deadline) == std::future_status::ready) results[index] = addresses.get();
  }
  shared->next = pending.size();  // Names that are still waiting are dropped.
  return results;
}

}  // namespace ndtrace
