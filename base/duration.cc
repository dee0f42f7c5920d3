#include "base/duration.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/time/time.h"
#include "base/text.h"

namespace ndtrace {

absl::StatusOr<int64_t> ParseDurationNs(const std::string& text) {
  absl::Duration duration;
  if (!absl::ParseDuration(absl::StrReplaceAll(text, {{" ", ""}, {"min", "m"}, {"sec", "s"}}), &duration)) {
    return absl::InvalidArgumentError(
        absl::StrCat("'", Printable(text), "' is not a duration; give a number and a unit, as in 500ms, 30s or 5m"));
  }
  if (duration < absl::Milliseconds(1) || duration > absl::Hours(7 * 24)) {
    return absl::InvalidArgumentError("a duration must lie between 1ms and 168h");
  }
  return absl::ToInt64Nanoseconds(duration);
}

}  // namespace ndtrace
