#include "daemon/import/flight_recorder/plain_data.h"

#include <simdjson.h>

#include <cstring>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_format.h"
#include "base/limits.h"
#include "base/status.h"

namespace ndtrace {
namespace {

// Some 150 MiB. A dump of 20,000 entries has about a million.
constexpr size_t kMaxPlainValues = size_t{2} << 20;
// No dictionary that is looked into has more, and a longer one must not make each look slow.
constexpr size_t kMostSearchedKeys = 64;

absl::Status TooManyValues() {
  return absl::ResourceExhaustedError("holds over two million values; lower TORCH_NCCL_TRACE_BUFFER_SIZE");
}

}  // namespace

const PlainData::Value& PlainData::Value::operator[](std::string_view key) const {
  static const Value& absent = *new Value;
  for (size_t i = 0; kind == kDictionary && i + 1 < std::min(items.size(), 2 * kMostSearchedKeys); i += 2) {
    if (items[i]->kind == kText && items[i]->text == key) return *items[i + 1];
  }
  return absent;
}

PlainData::Value* PlainData::Add(Value value) {
  return values_.size() < kMaxPlainValues ? &values_.emplace_back(std::move(value)) : nullptr;
}

// The opcodes for plain data of protocols 2 to 5. PyTorch writes protocol 2.
class Unpickler {
 public:
  Unpickler(std::string_view bytes, PlainData& data) : all_(bytes), rest_(bytes), data_(data) {}

  absl::StatusOr<const PlainData::Value*> Run() {
    while (status_.ok()) {
      const auto opcode = static_cast<uint8_t>(Number(1));
      if (opcode == '.' && status_.ok())
        return stack_.empty() ? Malformed() : absl::StatusOr<const Value*>(stack_.back());
      if (status_.ok()) Execute(opcode);
      if (stack_.size() + marks_.size() + memo_.size() > 4 * kMaxPlainValues) status_.Update(TooManyValues());
    }
    return status_;
  }

 private:
  using Value = PlainData::Value;

  absl::Status Malformed() const {
    return absl::DataLossError(absl::StrFormat("is a malformed pickle, at byte %d", all_.size() - rest_.size()));
  }

  std::string_view Bytes(uint64_t count) {
    if (count > rest_.size())
      status_.Update(absl::OutOfRangeError(absl::StrFormat("is cut off after %d bytes", all_.size())));
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  uint64_t Number(size_t bytes) {
    uint64_t number = 0;
    Bytes(bytes).copy(reinterpret_cast<char*>(&number), sizeof number);
    return number;
  }

  void Push(Value value) {
    Value* added = data_.Add(std::move(value));
    added != nullptr ? stack_.push_back(added) : status_.Update(TooManyValues());
  }
  void PushInteger(int64_t integer) { Push({.kind = Value::kInteger, .integer = integer}); }

  void PushLong(size_t bytes) {
    const uint64_t bits = Number(bytes);
    if (bytes > sizeof bits) return Push({});
    const int unused = bytes == 0 ? 0 : 64 - 8 * bytes;
    PushInteger(static_cast<int64_t>(bits << unused) >> unused);
  }

  std::vector<const Value*> Pop(size_t count) {
    if (count > stack_.size()) return status_.Update(Malformed()), std::vector<const Value*>();
    std::vector<const Value*> popped(stack_.end() - count, stack_.end());
    stack_.resize(stack_.size() - count);
    return popped;
  }

  std::vector<const Value*> PopToMark() {
    const size_t count = marks_.empty() ? SIZE_MAX : stack_.size() - marks_.back();
    if (!marks_.empty()) marks_.pop_back();
    return Pop(count);
  }

  void Extend(Value::Kind kind, const std::vector<const Value*>& items) {
    if (stack_.empty() || stack_.back()->kind != kind) return status_.Update(Malformed());
    stack_.back()->items.insert(stack_.back()->items.end(), items.begin(), items.end());
    if ((item_count_ += items.size()) > 8 * kMaxPlainValues) status_.Update(TooManyValues());
  }

  void PushTuple(const std::vector<const Value*>& items) {
    Push({.kind = Value::kList});
    Extend(Value::kList, items);
  }

  void Remember(uint64_t key) { stack_.empty() ? status_.Update(Malformed()) : void(memo_[key] = stack_.back()); }

  void Recall(uint64_t key) {
    const auto found = memo_.find(key);
    found != memo_.end() ? stack_.push_back(found->second) : status_.Update(Malformed());
  }

  void Execute(uint8_t opcode) {
    switch (opcode) {
      case 0x80:
        return void(Bytes(1));  // PROTO
      case 0x95:
        return void(Bytes(8));  // FRAME
      case '(':
        return marks_.push_back(stack_.size());
      case 'N':
        return Push({});
      case 'G':
        return Bytes(8), Push({});  // BINFLOAT
      case 0x88:
        return PushInteger(1);  // NEWTRUE
      case 0x89:
        return PushInteger(0);  // NEWFALSE
      case 'K':
        return PushInteger(Number(1));
      case 'M':
        return PushInteger(Number(2));
      case 'J':
        return PushInteger(static_cast<int32_t>(Number(4)));
      case 0x8a:
        return PushLong(Number(1));
      case 0x8c:  // SHORT_BINUNICODE
      case 'C':
        return Push({.kind = Value::kText, .text = Bytes(Number(1))});
      case 'X':  // BINUNICODE
      case 'B':
        return Push({.kind = Value::kText, .text = Bytes(Number(4))});
      case ']':
      case ')':
        return Push({.kind = Value::kList});
      case '}':
        return Push({.kind = Value::kDictionary});
      case 'a':
        return Extend(Value::kList, Pop(1));
      case 'e':
        return Extend(Value::kList, PopToMark());
      case 's':
        return Extend(Value::kDictionary, Pop(2));
      case 'u':
        return Extend(Value::kDictionary, PopToMark());
      case 't':
        return PushTuple(PopToMark());
      case 0x85:  // TUPLE1 to TUPLE3
      case 0x86:
      case 0x87:
        return PushTuple(Pop(opcode - 0x84));
      case 'q':
        return Remember(Number(1));
      case 'r':
        return Remember(Number(4));
      case 0x94:
        return Remember(memo_.size());
      case 'h':
        return Recall(Number(1));
      case 'j':
        return Recall(Number(4));
      default:
        status_ = absl::InvalidArgumentError(
            absl::StrFormat("is a pickle of more than plain data (opcode 0x%02x at byte %d), which is never run",
                            opcode, all_.size() - rest_.size() - 1));
    }
  }

  const std::string_view all_;
  std::string_view rest_;
  PlainData& data_;
  absl::Status status_;
  std::vector<Value*> stack_;
  std::vector<size_t> marks_;
  absl::flat_hash_map<uint64_t, Value*> memo_;
  size_t item_count_ = 0;
};

class JsonCopier {
 public:
  explicit JsonCopier(PlainData& data) : data_(data) {}

  // Null if there are too many values. The parser has bounded the depth.
  const PlainData::Value* Copy(simdjson::dom::element element) {
    PlainData::Value value;
    simdjson::dom::array array;
    simdjson::dom::object object;
    if (std::string_view text; !element.get(text)) return Text(text);
    if (bool truth = false; !element.get(truth)) return data_.Add({.kind = value.kInteger, .integer = truth});
    if (!element.get(value.integer)) {
      value.kind = value.kInteger;
    } else if (!element.get(array)) {
      value.kind = value.kList;
      for (const simdjson::dom::element each : array) value.items.push_back(Copy(each));
    } else if (!element.get(object)) {
      value.kind = value.kDictionary;
      for (const auto [key, each] : object) value.items.insert(value.items.end(), {Text(key), Copy(each)});
    }
    return data_.Add(std::move(value));  // If that failed for an item, it fails here too.
  }

 private:
  const PlainData::Value* Text(std::string_view text) {
    if (const auto known = texts_.find(text); known != texts_.end()) return known->second;
    if (data_.values_.size() == kMaxPlainValues) return nullptr;
    const std::string_view kept = data_.texts_.emplace_back(text);
    return texts_[kept] = data_.Add({.kind = PlainData::Value::kText, .text = kept});
  }

  PlainData& data_;
  absl::flat_hash_map<std::string_view, const PlainData::Value*> texts_;
};

absl::Status PlainData::ParsePickle(std::string bytes) {
  NDT_ASSIGN_OR_RETURN(root_, Unpickler(texts_.emplace_back(std::move(bytes)), *this).Run());
  return absl::OkStatus();
}

absl::Status PlainData::ParseJson(const std::string& text) {
  simdjson::dom::parser parser;
  simdjson::dom::element document;
  simdjson::error_code error = parser.allocate(text.size(), kMaxJsonDepth);
  if (!error) error = parser.parse(text).get(document);
  if (error)
    return absl::DataLossError(absl::StrFormat("is cut off or malformed (%s)", simdjson::error_message(error)));
  root_ = JsonCopier(*this).Copy(document);
  return root_ != nullptr ? absl::OkStatus() : TooManyValues();
}

}  // namespace ndtrace
