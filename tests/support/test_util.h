#pragma once

#include <cstdlib>
#include <filesystem>
#include <string>

#include "base/status.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"

#define ASSERT_OK(expression) ASSERT_EQ((expression), absl::OkStatus())

// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define ASSERT_OK_AND_ASSIGN(target, expression)      \
  auto NDT_JOIN(ndt_result, __LINE__) = (expression); \
  ASSERT_OK(NDT_JOIN(ndt_result, __LINE__).status()); \
  target = *std::move(NDT_JOIN(ndt_result, __LINE__))
// NOLINTEND(bugprone-macro-parentheses)

namespace ndtrace {

// A new folder that is removed with its contents.
class TempFolder {
 public:
  TempFolder() {
    std::string name = ::testing::TempDir() + "ndtrace-test-XXXXXX";
    if (mkdtemp(name.data()) == nullptr) std::abort();
    path_ = name;
  }
  TempFolder(const TempFolder&) = delete;
  TempFolder& operator=(const TempFolder&) = delete;
  ~TempFolder() { std::filesystem::remove_all(path_); }

  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

}  // namespace ndtrace
