#include "base/sorting.h"

#include <random>
#include <utility>

#include "tests/support/test_util.h"

namespace ndtrace {
namespace {

TEST(SortMostlySorted, GivesWhatAStableSortDoes) {
  std::mt19937 random(1);
  const auto less = [](const auto& a, const auto& b) { return a.first < b.first; };
  for (int round = 0; round < 2000; ++round) {
    std::vector<std::pair<int, int>> items(random() % 40);
    const int disorder = 1 + random() % 30;
    for (int i = 0; i < items.size(); ++i) items[i] = {i / 2 + random() % disorder, i};
    const size_t sorted = random() % (items.size() + 1);
    std::stable_sort(items.begin(), items.begin() + sorted, less);
    std::vector<std::pair<int, int>> expected = items;
    std::stable_sort(expected.begin(), expected.end(), less);
    SortMostlySorted(items, sorted, less);
    ASSERT_EQ(items, expected);
  }
}

}  // namespace
}  // namespace ndtrace
