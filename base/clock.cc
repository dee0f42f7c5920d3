#include "base/clock.h"

#include <fstream>
#include <string>

namespace ndtrace {

int64_t TimeNamespaceOffsetNs() {
  std::ifstream offsets("/proc/self/timens_offsets");
  std::string clock;
  int64_t seconds = 0;
  int64_t nanoseconds = 0;
  while (offsets >> clock >> seconds >> nanoseconds) {
    if (clock == "monotonic") return seconds * kSecond + nanoseconds;
  }
  return 0;
}

}  // namespace ndtrace
