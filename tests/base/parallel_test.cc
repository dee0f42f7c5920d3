#include "base/parallel.h"

#include <new>

#include "gtest/gtest.h"

namespace ndtrace {
namespace {

TEST(ParallelFor, AnExceptionOnAnyThreadReachesTheCaller) {
  const auto exhaust = [](size_t /*index*/) -> absl::Status { throw std::bad_alloc(); };
  EXPECT_THROW(ParallelFor(100, exhaust).IgnoreError(), std::bad_alloc);
}

}  // namespace
}  // namespace ndtrace
