#include "daemon/import/json/chrome_json.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include <bit>
#include <cstring>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "base/limits.h"
#include "base/status.h"
#include "daemon/import/json/json_repair.h"

namespace ndtrace {
namespace {

constexpr size_t kFirstReadBytes = size_t{4} << 10;
constexpr size_t kReadBytes = size_t{256} << 10;
constexpr size_t kUsualEventBytes = size_t{64} << 10;
constexpr size_t kMaxValueBytes = size_t{64} << 20;

// Finds where a value ends, by its quotes and brackets alone.
class ValueScanner {
 public:
  explicit ValueScanner(int max_depth) : max_depth_(max_depth) {}

  // `text` begins with the value and may have grown since the last call. True if the value has ended or is too deep.
  bool Scan(std::string_view text) {
    if (text[0] != '{' && text[0] != '[' && text[0] != '"') {
      length_ = std::min(text.find_first_of(",]} \t\r\n", length_), text.size());
      return length_ < text.size();
    }
    while (length_ < text.size()) {
      if (ScanBlocks(text)) return true;
      for (const size_t end = std::min(text.size(), length_ + kBlock); length_ < end;) {
        if (Take(text[length_++])) return true;
      }
    }
    return false;
  }

  size_t length() const { return length_; }
  bool too_deep() const { return depth_ > max_depth_; }

 private:
  static constexpr size_t kBlock = 64;

  bool TakeBracket(char c) {
    depth_ += c == '{' || c == '[' ? 1 : -1;
    return depth_ == 0 || too_deep();
  }

  bool Take(char c) {
    if (!in_string_) {
      in_string_ = c == '"';
      return (c == '{' || c == '[' || c == '}' || c == ']') && TakeBracket(c);
    }
    if (std::exchange(escaped_, false)) return false;
    escaped_ = c == '\\';
    in_string_ = c != '"';
    return !in_string_ && depth_ == 0;
  }

  // Does what Take would, a block at a time, up to a block with a backslash.
  bool ScanBlocks([[maybe_unused]] std::string_view text) {
#ifdef __SSE2__
    for (; text[0] != '"' && !escaped_ && length_ + kBlock <= text.size(); length_ += kBlock) {
      uint64_t quotes = 0;
      uint64_t brackets = 0;
      uint64_t backslashes = 0;
#pragma GCC unroll 4
      for (size_t offset = 0; offset < kBlock; offset += 16) {
        const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(text.data() + length_ + offset));
        const auto where = [offset](__m128i among, char c) {
          return static_cast<uint64_t>(_mm_movemask_epi8(_mm_cmpeq_epi8(among, _mm_set1_epi8(c)))) << offset;
        };
        const __m128i folded = _mm_or_si128(bytes, _mm_set1_epi8('{' - '['));
        quotes |= where(bytes, '"');
        backslashes |= where(bytes, '\\');
        brackets |= where(folded, '{') | where(folded, '}');
      }
      if (backslashes != 0) break;
      uint64_t quoted = quotes ^ uint64_t { in_string_ };
#pragma GCC unroll 6
      for (int shift = 1; shift < kBlock; shift *= 2) quoted ^= quoted << shift;
      for (brackets &= ~quoted; brackets != 0; brackets &= brackets - 1) {
        const size_t at = length_ + std::countr_zero(brackets);
        if (TakeBracket(text[at])) {
          length_ = at + 1;
          return true;
        }
      }
      in_string_ = (quoted >> (kBlock - 1)) != 0;
    }
#endif
    return false;
  }

  const int max_depth_;
  size_t length_ = 0;
  int depth_ = 0;
  bool in_string_ = false;
  bool escaped_ = false;
};

class ChromeJsonReader {
 public:
  ChromeJsonReader(const ByteSource& source, const ChromeJsonSink& sink) : source_(source), sink_(sink) {}

  absl::Status Read() {
    constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
    while (rest_.size() < kByteOrderMark.size()) NDT_RETURN_IF_ERROR(ReadMore());
    if (rest_.starts_with(kByteOrderMark)) rest_.remove_prefix(kByteOrderMark.size());
    NDT_ASSIGN_OR_RETURN(const char first, Peek());
    if (first != '[' && first != '{') return absl::InvalidArgumentError("is not JSON in UTF-8");
    NDT_RETURN_IF_ERROR(first == '[' ? ReadEvents(/*depth=*/1) : ReadTopObject());
    if (!is_trace_) return absl::InvalidArgumentError("is JSON with no trace events");
    // Reading to the end also has gzip check its sum.
    const absl::StatusOr<char> after = Peek();
    if (after.ok()) return Malformed("more follows the end of the trace");
    return ended_ ? absl::OkStatus() : after.status();
  }

 private:
  absl::Status Malformed(const char* what) const {
    const std::string place = absl::StrCat("byte ", total_ - rest_.size(), ": ", what);
    return is_trace_ ? absl::DataLossError(absl::StrCat("is malformed at ", place, "; export the trace again"))
                     : absl::InvalidArgumentError(absl::StrCat("is no trace (at ", place, ")"));
  }

  absl::Status PastLimit(const std::string& what) const {
    const bool foreign = !is_trace_ && !in_events_;
    return {foreign ? absl::StatusCode::kInvalidArgument : absl::StatusCode::kResourceExhausted,
            absl::StrCat(what, " at byte ", total_ - rest_.size(), ", which no profiler writes")};
  }

  absl::Status ReadMore() {
    const size_t kept = rest_.size();
    if (kept > 0 && rest_.data() != buffer_.data()) std::memmove(buffer_.data(), rest_.data(), kept);
    const size_t wanted = std::clamp<size_t>(total_, kFirstReadBytes, kReadBytes);
    if (buffer_.size() < kept + wanted) buffer_.resize(kept + 2 * wanted);
    rest_ = {buffer_.data(), kept};
    NDT_ASSIGN_OR_RETURN(const size_t count, source_(buffer_.data() + kept, buffer_.size() - kept));
    rest_ = {buffer_.data(), kept + count};
    total_ += count;
    if (count > 0) return absl::OkStatus();
    ended_ = true;
    return absl::OutOfRangeError(total_ == 0 ? "is empty" : absl::StrCat("is cut off after ", total_, " bytes"));
  }

  // The next character that is not white space.
  absl::StatusOr<char> Peek() {
    for (const uint64_t from = total_;;) {
      while (!rest_.empty() && absl::ascii_isspace(rest_[0])) rest_.remove_prefix(1);
      if (!rest_.empty()) return rest_[0];
      if (total_ - from > kMaxValueBytes) return PastLimit("has more than 64 MiB of white space");
      NDT_RETURN_IF_ERROR(ReadMore());
    }
  }

  // The value that `rest_` begins with, within `depth` brackets.
  absl::StatusOr<std::string_view> PeekValue(int depth) {
    ValueScanner scanner(kMaxJsonDepth - depth);
    while (!scanner.Scan(rest_)) {
      if (rest_.size() > kMaxValueBytes) return PastLimit("has an event or value of more than 64 MiB");
      NDT_RETURN_IF_ERROR(ReadMore());
    }
    if (scanner.too_deep()) return PastLimit(absl::StrCat("is nested deeper than ", kMaxJsonDepth, " levels"));
    return rest_.substr(0, scanner.length());
  }

  // Calls `read` at each item of the array or object that `rest_` begins with. A comma may follow the last.
  absl::Status ReadItems(char closing, auto read) {
    do {
      rest_.remove_prefix(1);
      NDT_ASSIGN_OR_RETURN(const char first, Peek());
      if (first == closing) break;
      NDT_RETURN_IF_ERROR(read());
      NDT_RETURN_IF_ERROR(Peek().status());
    } while (rest_[0] == ',');
    if (rest_[0] != closing) return Malformed("a comma is missing");
    rest_.remove_prefix(1);
    return absl::OkStatus();
  }

  // Parses the event that `rest_` begins with into `object_`, and returns its length. After a stray quote the scanner
  // takes text for structure and structure for text, so it is not followed far before a repair is tried.
  absl::StatusOr<size_t> ParseEvent(int depth) {
    ValueScanner scanner(kMaxJsonDepth - depth);
    bool scanned = scanner.Scan(rest_.substr(0, kUsualEventBytes));
    if (scanned && !scanner.too_deep() && object_.Parse(rest_.substr(0, scanner.length()))) return scanner.length();
    while (rest_.size() < kUsualEventBytes && !ended_) {
      if (absl::Status more = ReadMore(); !more.ok() && !ended_) return more;
    }
    const std::string_view near = rest_.substr(0, kUsualEventBytes);
    scanned = scanned || scanner.Scan(near);
    if (scanned && !scanner.too_deep() && object_.Parse(near.substr(0, scanner.length()))) return scanner.length();
    const std::optional<RepairedJson> repaired = RepairObject(near, ended_ && near.size() == rest_.size());
    ValueScanner check(kMaxJsonDepth - depth);
    if (repaired && check.Scan(repaired->json) && !check.too_deep() && object_.Parse(repaired->json) &&
        !object_["ph"].text.empty() && !object_["name"].text.empty()) {
      return repaired->length;
    }
    NDT_ASSIGN_OR_RETURN(const std::string_view text, PeekValue(depth));
    if (!object_.Parse(text)) return Malformed("an event is not valid JSON");
    return text.size();
  }

  absl::Status ReadEvents(int depth) {
    return ReadItems(']', [&] {
      if (rest_[0] != '{') {
        if (rest_[0] == '[') NDT_RETURN_IF_ERROR(PeekValue(depth).status());
        return Malformed("an event is no object");
      }
      in_events_ = true;
      NDT_ASSIGN_OR_RETURN(const size_t length, ParseEvent(depth));
      is_trace_ = is_trace_ || !object_["ph"].text.empty();
      rest_.remove_prefix(length);
      return sink_.event(object_);
    });
  }

  absl::Status ReadTopObject() {
    return ReadItems('}', [&] {
      if (rest_[0] != '"') return Malformed("a key is missing");
      NDT_ASSIGN_OR_RETURN(const std::string_view quoted, PeekValue(1));
      const std::string key(quoted);
      rest_.remove_prefix(key.size());
      NDT_ASSIGN_OR_RETURN(const char colon, Peek());
      if (colon != ':') return Malformed("a colon is missing");
      rest_.remove_prefix(1);
      NDT_ASSIGN_OR_RETURN(const char first, Peek());
      if (key == "\"traceEvents\"" && first == '[') {
        is_trace_ = true;
        return ReadEvents(/*depth=*/2);
      }
      NDT_ASSIGN_OR_RETURN(const std::string_view value, PeekValue(1));
      if (object_.Parse(("{" + key + ":").append(value) + "}")) sink_.member(object_);
      rest_.remove_prefix(value.size());
      return absl::OkStatus();
    });
  }

  const ByteSource& source_;
  const ChromeJsonSink& sink_;
  JsonObject object_;
  std::string buffer_;
  std::string_view rest_;  // What has been read into the buffer and not used yet.
  uint64_t total_ = 0;
  bool ended_ = false;
  bool in_events_ = false;
  bool is_trace_ = false;
};

}  // namespace

absl::Status ReadChromeJson(const ByteSource& source, const ChromeJsonSink& sink) {
  return ChromeJsonReader(source, sink).Read();
}

}  // namespace ndtrace
