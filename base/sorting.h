#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

namespace ndtrace {

// A stable sort that moves each item about twice if most are in order already, as the first `sorted` must be.
template <typename T>
void SortMostlySorted(std::vector<T>& items, size_t sorted, auto less) {
  const auto first_late = std::is_sorted_until(items.begin() + (sorted > 0 ? sorted - 1 : 0), items.end(), less);
  if (first_late == items.end()) return;
  std::vector<T> late;
  auto kept = first_late;
  for (auto item = first_late; item != items.end(); ++item) {
    if (less(*item, kept[-1])) {
      late.push_back(*item);
    } else {
      *kept++ = *item;
    }
  }
  if (!std::is_sorted(late.begin(), late.end(), less)) std::stable_sort(late.begin(), late.end(), less);
  for (auto place = items.end(); !late.empty(); late.pop_back()) {
    while (kept != items.begin() && less(late.back(), kept[-1])) *--place = *--kept;
    *--place = late.back();
  }
}

}  // namespace ndtrace
