#include "daemon/output/tables/values.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <memory>

#include "absl/numeric/int128.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/time/time.h"
#include "base/status.h"
#include "base/text.h"
#include "daemon/output/tables/handle.h"

namespace ndtrace {
namespace {

template <typename Value>
const Value& Raw(duckdb_vector vector, idx_t row) {
  return static_cast<const Value*>(duckdb_vector_get_data(vector))[row];
}

std::optional<absl::int128> IntegerAt(duckdb_type type, duckdb_vector vector, idx_t row) {
  switch (type) {
    case DUCKDB_TYPE_TINYINT:
      return int{Raw<int8_t>(vector, row)};
    case DUCKDB_TYPE_SMALLINT:
      return Raw<int16_t>(vector, row);
    case DUCKDB_TYPE_INTEGER:
      return Raw<int32_t>(vector, row);
    case DUCKDB_TYPE_BIGINT:
      return Raw<int64_t>(vector, row);
    case DUCKDB_TYPE_UTINYINT:
      return Raw<uint8_t>(vector, row);
    case DUCKDB_TYPE_USMALLINT:
      return Raw<uint16_t>(vector, row);
    case DUCKDB_TYPE_UINTEGER:
      return Raw<uint32_t>(vector, row);
    case DUCKDB_TYPE_UBIGINT:
      return Raw<uint64_t>(vector, row);
    case DUCKDB_TYPE_HUGEINT:
      return absl::MakeInt128(Raw<duckdb_hugeint>(vector, row).upper, Raw<duckdb_hugeint>(vector, row).lower);
    default:
      return std::nullopt;
  }
}

ResultValue DecimalValue(absl::int128 units, int scale) {
  std::string text = absl::StrFormat("%0*d", scale + 1 + (units < 0 ? 1 : 0), units);
  if (scale > 0) text.insert(text.size() - scale, ".");
  return {ResultValue::kNumber, text};
}

// JSON has no NaN or infinity, so those become text.
ResultValue RealValue(auto value) {
  char digits[32];
  char* end = std::to_chars(std::begin(digits), std::end(digits), value).ptr;
  return {std::isfinite(value) ? ResultValue::kNumber : ResultValue::kText, std::string(digits, end)};
}

ResultValue TimeValue(const char* format, absl::Duration since_epoch) {
  return {ResultValue::kText, absl::FormatTime(format, absl::UnixEpoch() + since_epoch, absl::UTCTimeZone())};
}

absl::StatusOr<ResultValue> ListValue(duckdb_vector vector, idx_t row) {
  const auto& entry = Raw<duckdb_list_entry>(vector, row);
  std::vector<std::string> items;
  for (idx_t i = 0; i < entry.length; ++i) {
    NDT_ASSIGN_OR_RETURN(const ResultValue item, ValueAt(duckdb_list_vector_get_child(vector), entry.offset + i));
    items.push_back(item.AsJson());
  }
  return ResultValue{ResultValue::kOtherJson, absl::StrCat("[", absl::StrJoin(items, ", "), "]")};
}

absl::StatusOr<ResultValue> StructValue(duckdb_logical_type type, duckdb_vector vector, idx_t row) {
  std::vector<std::string> items;
  for (idx_t i = 0; i < duckdb_struct_type_child_count(type); ++i) {
    const std::unique_ptr<char, void (*)(void*)> name(duckdb_struct_type_child_name(type, i), duckdb_free);
    NDT_ASSIGN_OR_RETURN(const ResultValue item, ValueAt(duckdb_struct_vector_get_child(vector, i), row));
    items.push_back(absl::StrCat(JsonString(name.get()), ": ", item.AsJson()));
  }
  return ResultValue{ResultValue::kOtherJson, absl::StrCat("{", absl::StrJoin(items, ", "), "}")};
}

}  // namespace

std::string ResultValue::AsJson() const { return kind == kNull ? "null" : kind == kText ? JsonString(text) : text; }
std::string ResultValue::AsText() const { return kind == kNull ? "NULL" : kind == kText ? Printable(text) : text; }

std::string ResultValue::AsCsv() const {
  if (kind == kNull || kind == kNumber) return kind == kNull ? "" : text;
  std::string field = AsText();
  // Some spreadsheets pass over leading spaces, and take the full-width signs for the plain ones.
  const absl::string_view start = absl::StripLeadingAsciiWhitespace(field);
  const auto begins = [&](const char* sign) { return absl::StartsWith(start, sign); };
  if (std::ranges::any_of(std::array{"=", "+", "-", "@", "＝", "＋", "－", "＠"}, begins)) field.insert(0, "'");
  // A semicolon separates fields in some locales.
  if (!field.empty() && field.find_first_of(",;\"") == std::string::npos) return field;
  return absl::StrCat("\"", absl::StrReplaceAll(field, {{"\"", "\"\""}}), "\"");
}

absl::StatusOr<ResultValue> ValueAt(duckdb_vector vector, idx_t row) {
  if (!duckdb_validity_row_is_valid(duckdb_vector_get_validity(vector), row)) return ResultValue();
  const TypeHandle type(duckdb_vector_get_column_type(vector));
  const duckdb_type id = duckdb_get_type_id(*type);
  if (const std::optional<absl::int128> integer = IntegerAt(id, vector, row)) return DecimalValue(*integer, 0);
  switch (id) {
    case DUCKDB_TYPE_BOOLEAN:
      return ResultValue{ResultValue::kOtherJson, Raw<bool>(vector, row) ? "true" : "false"};
    case DUCKDB_TYPE_DECIMAL:
      return DecimalValue(IntegerAt(duckdb_decimal_internal_type(*type), vector, row).value_or(0),
                          duckdb_decimal_scale(*type));
    case DUCKDB_TYPE_FLOAT:
      return RealValue(Raw<float>(vector, row));
    case DUCKDB_TYPE_DOUBLE:
      return RealValue(Raw<double>(vector, row));
    case DUCKDB_TYPE_VARCHAR: {
      const auto& text = Raw<duckdb_string_t>(vector, row);
      const char* data = duckdb_string_is_inlined(text) ? text.value.inlined.inlined : text.value.pointer.ptr;
      return ResultValue{ResultValue::kText, std::string(data, text.value.inlined.length)};
    }
    case DUCKDB_TYPE_DATE:
      return TimeValue("%Y-%m-%d", absl::Hours(24) * Raw<int32_t>(vector, row));
    case DUCKDB_TYPE_TIMESTAMP:
    case DUCKDB_TYPE_TIMESTAMP_TZ:
      return TimeValue("%Y-%m-%dT%H:%M:%E*SZ", absl::Microseconds(Raw<int64_t>(vector, row)));
    case DUCKDB_TYPE_LIST:
    case DUCKDB_TYPE_MAP:  // A list of keys with their values.
      return ListValue(vector, row);
    case DUCKDB_TYPE_STRUCT:
      return StructValue(*type, vector, row);
    default:
      return absl::UnimplementedError("a column of the result has a type that cannot be printed; add ::VARCHAR to it");
  }
}

}  // namespace ndtrace
