#pragma once

#include <algorithm>
#include <vector>

namespace ndtrace {

// The value that `share` of the others lie below, without interpolation. Zero if there are none.
template <typename T>
T Quantile(std::vector<T> values, double share) {
  if (values.empty()) return T{};
  const auto nth = values.begin() + static_cast<size_t>(share * static_cast<double>(values.size() - 1));
  std::nth_element(values.begin(), nth, values.end());
  return *nth;
}

// Of an even number of values, the lower middle one.
template <typename T>
T Median(std::vector<T> values) {
  return Quantile(std::move(values), 0.5);
}

// Zero unless `whole` is positive.
inline double Share(double part, double whole) { return whole > 0 ? part / whole : 0; }

}  // namespace ndtrace
