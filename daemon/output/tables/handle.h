#pragma once

#include <duckdb.h>

namespace ndtrace {

// Owns one of the things that DuckDB's C interface hands out.
template <typename Value, void (*kDestroy)(Value*)>
class Handle {
 public:
  Handle() = default;
  explicit Handle(Value value) : value_(value) {}
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;
  ~Handle() { kDestroy(&value_); }

  Value operator*() const { return value_; }
  Value* address() { return &value_; }

 private:
  Value value_{};
};

using TypeHandle = Handle<duckdb_logical_type, duckdb_destroy_logical_type>;

}  // namespace ndtrace
