#include "daemon/import/sorted_rows.h"

#include <algorithm>
#include <random>

#include "tests/support/test_util.h"

namespace ndtrace {
namespace {

TEST(SortedRows, EachListIsSortedStablyHoweverFewRowsFitInMemory) {
  using Entries = std::vector<std::pair<int64_t, uint32_t>>;
  std::mt19937 random(1);
  for (const size_t rows_in_memory : {1, 7, 500, 3000, 100'000}) {
    SortedRows<Launch> rows(rows_in_memory);
    std::vector<Entries> expected(4);
    for (uint32_t i = 0; i < 3000; ++i) {
      const size_t list = random() % 3;
      const Launch launch{static_cast<int64_t>(random() % 200), 0, i};
      ASSERT_OK(rows.Add(list, launch));
      expected[list].emplace_back(launch.time_ns, i);
    }
    for (size_t list = 0; list < expected.size(); ++list) {
      EXPECT_EQ(rows.Has(list), list < 3);
      Entries found;
      ASSERT_OK(rows.Stream(list)([&](std::span<const Launch> block) {
        for (const Launch& launch : block) found.emplace_back(launch.time_ns, launch.correlation);
        return absl::OkStatus();
      }));
      std::ranges::sort(expected[list]);
      EXPECT_EQ(found, expected[list]) << rows_in_memory;
    }
  }
}

}  // namespace
}  // namespace ndtrace
