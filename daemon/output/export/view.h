#pragma once

// The order and the names under which ranks are shown.

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "daemon/timeline/timeline.h"

namespace ndtrace {

// The ranks that differ only along the view's axis: one pipeline, for instance.
struct AxisGroup {
  struct Entry {
    size_t index;            // In Timeline::ranks.
    std::string name;        // Printable. Names sort as the entries of all groups do.
    std::string short_name;  // The same, within the group.
  };

  std::string name;
  std::vector<Entry> entries;
};

// With kNoAxis, one group in order of rank.
std::vector<AxisGroup> ArrangeRanks(const Timeline& timeline, std::span<const size_t> indices, Axis view);

}  // namespace ndtrace
