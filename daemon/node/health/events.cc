#include "daemon/node/health/events.h"

#include <algorithm>

#include "base/clock.h"

namespace ndtrace {
namespace {

constexpr int64_t kRepeatNs = 60 * kSecond;
constexpr size_t kMaxRecentEvents = 256;

}  // namespace

void HardwareEvents::Subscribe(Subscriber subscriber) {
  const absl::MutexLock lock(&mutex_);
  subscribers_.push_back(std::move(subscriber));
}

void HardwareEvents::Publish(const pb::HardwareEvent& event) {
  const auto is_repeated = [&](const pb::HardwareEvent& earlier) {
    return event.time_ns() - earlier.time_ns() < kRepeatNs && earlier.kind() == event.kind() &&
           earlier.xid() == event.xid() && earlier.gpu().uuid() == event.gpu().uuid() && earlier.port() == event.port();
  };
  std::vector<Subscriber> subscribers;
  {
    const absl::MutexLock lock(&mutex_);
    if (std::ranges::any_of(recent_, is_repeated)) return;
    if (recent_.size() == kMaxRecentEvents) recent_.pop_front();
    recent_.push_back(event);
    subscribers = subscribers_;
  }
  for (const Subscriber& subscriber : subscribers) subscriber(event);
}

std::vector<pb::HardwareEvent> HardwareEvents::Recent() const {
  const absl::MutexLock lock(&mutex_);
  return {recent_.begin(), recent_.end()};
}

}  // namespace ndtrace
