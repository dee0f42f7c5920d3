#include "daemon/import/json/json.h"

#include <simdjson.h>

#include <charconv>
#include <cstring>

#include "absl/strings/ascii.h"
#include "base/text.h"

namespace ndtrace {
namespace {

namespace ondemand = simdjson::ondemand;

std::string_view TrimJsonSpace(std::string_view text) {
  while (!text.empty() && text.back() <= ' ' && text.back() > 0) text.remove_suffix(1);
  while (!text.empty() && text.front() <= ' ' && text.front() > 0) text.remove_prefix(1);
  return text;
}

std::string WithPrintableStrings(std::string_view json) {
  std::string repaired;
  for (size_t open = json.find('"'); open != std::string_view::npos; open = json.find('"')) {
    size_t close = open + 1;
    while (close < json.size() && json[close] != '"') close += json[close] == '\\' ? 2 : 1;
    if (close >= json.size()) break;
    repaired.append(json.substr(0, open + 1)).append(Printable(json.substr(open + 1, close - open - 1))) += '"';
    json.remove_prefix(close + 1);
  }
  return repaired.append(json);
}

bool ReadText(ondemand::value value, std::string_view& text) {
  text = value.raw_json_token();
  if (text.empty()) return false;
  if (ondemand::object object; text[0] == '{' && (value.get(object) || object.raw_json().get(text))) return false;
  if (ondemand::array array; text[0] == '[' && (value.get(array) || array.raw_json().get(text))) return false;
  text = TrimJsonSpace(text);
  if (text.size() < 2 || text.front() != '"') return true;
  text = text.substr(1, text.size() - 2);
  std::string_view unescaped;
  if (text.find('\\') != std::string_view::npos && !value.get_string().get(unescaped)) text = unescaped;
  return true;
}

}  // namespace

std::optional<int64_t> JsonText::Integer() const {
  int64_t value = 0;
  const char* end = text.data() + text.size();
  const auto [rest, error] = std::from_chars(text.data(), end, value);
  if (error != std::errc() || (rest != end && std::string_view(rest, end) != ".0")) return std::nullopt;
  return value;
}

std::optional<int64_t> JsonText::Nanoseconds() const {
  constexpr int64_t kMaxExponent = 400;
  const bool negative = text.starts_with('-');
  std::string_view digits = text.substr(negative);
  size_t length = 0;
  while (length < digits.size() && (absl::ascii_isdigit(digits[length]) || digits[length] == '.')) ++length;
  std::optional<int64_t> exponent = 0;
  if (length < digits.size()) {
    const std::string_view rest = digits.substr(length + 1);
    if (absl::ascii_tolower(digits[length]) != 'e') return std::nullopt;
    exponent = JsonText{rest.substr(rest.starts_with('+'))}.Integer();
  }
  digits = digits.substr(0, length);
  if (digits.empty() || !exponent || *exponent > kMaxExponent || *exponent < -kMaxExponent) return std::nullopt;

  // How many digits lie before the point once the number is in nanoseconds.
  int64_t whole = static_cast<int64_t>(std::min(digits.find('.'), digits.size())) + *exponent + 3;
  int64_t value = 0;
  const auto push = [&](int digit) {
    return !__builtin_mul_overflow(value, 10, &value) && !__builtin_add_overflow(value, digit, &value);
  };
  for (const char c : digits) {
    if (c == '.') continue;
    if (whole <= 0) {
      if (whole == 0 && c >= '5' && __builtin_add_overflow(value, 1, &value)) return std::nullopt;
      break;
    }
    --whole;
    if (!push(c - '0')) return std::nullopt;
  }
  for (; whole > 0; --whole) {
    if (!push(0)) return std::nullopt;
  }
  return negative ? -value : value;
}

std::optional<std::vector<int64_t>> JsonText::Integers() const {
  if (!text.starts_with('[') || !text.ends_with(']')) return std::nullopt;
  std::vector<int64_t> values;
  for (std::string_view rest = TrimJsonSpace(text.substr(1, text.size() - 2)); !rest.empty();) {
    const size_t comma = std::min(rest.find(','), rest.size());
    const std::optional<int64_t> value = JsonText{TrimJsonSpace(rest.substr(0, comma))}.Integer();
    if (!value) return std::nullopt;
    values.push_back(*value);
    rest.remove_prefix(std::min(comma + 1, rest.size()));
  }
  return values;
}

std::vector<std::string> JsonText::Elements() const {
  const simdjson::padded_string padded(WithPrintableStrings(text));
  ondemand::parser parser;
  ondemand::document document;
  ondemand::array array;
  std::vector<std::string> elements;
  if (!text.ends_with(']') || parser.iterate(padded).get(document) || document.get_array().get(array)) return elements;
  for (auto element : array) {
    ondemand::value value;
    std::string_view raw;
    if (element.get(value) || !ReadText(value, raw)) break;
    elements.emplace_back(raw);
  }
  return elements;
}

struct JsonObject::Parser {
  ondemand::parser parser;
  ondemand::document document;
  std::string padded;

  simdjson::error_code Begin(std::string_view json) {
    if (padded.size() < json.size() + simdjson::SIMDJSON_PADDING) {
      padded.resize(2 * json.size() + simdjson::SIMDJSON_PADDING);
    }
    std::memcpy(padded.data(), json.data(), json.size());
    return parser.iterate(padded.data(), json.size(), padded.size()).get(document);
  }
};

JsonObject::JsonObject() : parser_(std::make_unique<Parser>()) {}
JsonObject::~JsonObject() = default;

bool JsonObject::Parse(std::string_view json) {
  members_.clear();
  if (!json.starts_with('{') || !json.ends_with('}')) return false;
  if (parser_->Begin(json) && parser_->Begin(WithPrintableStrings(json))) return false;
  if (ReadMembers()) return true;
  members_.clear();
  return false;
}

bool JsonObject::ReadMembers() {
  ondemand::object object;
  if (parser_->document.get_object().get(object)) return false;
  for (auto member : object) {
    ondemand::field field;
    if (std::move(member).get(field)) return false;
    // No key that is looked for has an escape in it.
    const char* key = field.key().raw();
    size_t length = 0;
    while (key[length] != '"') ++length;
    std::string_view text;
    if (!ReadText(field.value(), text)) return false;
    members_.emplace_back(std::string_view(key, length), text);
  }
  return true;
}

}  // namespace ndtrace
