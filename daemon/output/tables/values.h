#pragma once

#include <duckdb.h>

#include <string>

#include "absl/status/statusor.h"

namespace ndtrace {

// A value of a query's result. Numbers keep all their digits.
struct ResultValue {
  enum Kind : uint8_t { kNull, kNumber, kText, kOtherJson };

  Kind kind = kNull;
  std::string text;  // JSON, unless the kind is kText.

  std::string AsJson() const;
  // Printable.
  std::string AsText() const;
  // Printable too. NULL is an empty field, and empty text is "". Text that begins like a formula gets a ' before it.
  std::string AsCsv() const;
};

// Fails for the few types that no column of the tables leads to.
absl::StatusOr<ResultValue> ValueAt(duckdb_vector vector, idx_t row);

}  // namespace ndtrace
