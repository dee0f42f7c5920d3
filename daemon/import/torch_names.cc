#include "daemon/import/torch_names.h"

#include <string>

#include "absl/strings/ascii.h"

namespace ndtrace {
namespace {

std::string LettersAndDigits(std::string_view text) {
  std::string kept;
  for (const char c : text) {
    if (absl::ascii_isalnum(c)) kept += absl::ascii_tolower(c);
  }
  return kept;
}

}  // namespace

pb::Function FunctionNamed(std::string_view name) {
  constexpr std::pair<std::string_view, pb::Function> kPrefixes[] = {
      {"allreduce", pb::FUNCTION_ALL_REDUCE},
      {"barrier", pb::FUNCTION_ALL_REDUCE},
      {"allgather", pb::FUNCTION_ALL_GATHER},
      {"reducescatter", pb::FUNCTION_REDUCE_SCATTER},
      {"alltoall", pb::FUNCTION_ALL_TO_ALL},
      {"broadcastunique", pb::FUNCTION_UNKNOWN},  // Part of setting a communicator up.
      {"broadcast", pb::FUNCTION_BROADCAST},
      {"reduce", pb::FUNCTION_REDUCE},
      {"send", pb::FUNCTION_SEND},
      {"recv", pb::FUNCTION_RECV}};
  const std::string letters = LettersAndDigits(name);
  for (const auto& [prefix, function] : kPrefixes) {
    if (letters.starts_with(prefix)) return function;
  }
  return pb::FUNCTION_UNKNOWN;
}

uint8_t ElementBytes(std::string_view type) {
  constexpr std::pair<std::string_view, uint8_t> kParts[] = {
      {"complexdouble", 16}, {"complexfloat", 8}, {"complexhalf", 4}, {"float8", 1}, {"float4", 1}, {"16", 2},
      {"half", 2},           {"short", 2},        {"64", 8},          {"long", 8},   {"double", 8}, {"int8", 1},
      {"char", 1},           {"byte", 1},         {"bool", 1},        {"float", 4},  {"int", 4}};
  const std::string letters = LettersAndDigits(type);
  for (const auto& [part, bytes] : kParts) {
    if (letters.find(part) != std::string::npos) return bytes;
  }
  return 0;
}

}  // namespace ndtrace
