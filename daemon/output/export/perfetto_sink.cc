// Perfetto's protobuf format: a Trace is a run of TracePackets. Field numbers are those of protos/perfetto/trace/.
//
// Track groups are plain tracks, not processes: the UI sorts processes by how many slices they have, but these by name.
// Sibling tracks of one name are drawn as one row, which is what lanes need.

#include <bit>
#include <cstring>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "daemon/output/export/sink.h"

namespace ndtrace {
namespace {

namespace wire {
enum Trace { kPacket = 1 };
enum Packet { kTimestamp = 8, kSequence = 10, kEvent = 11, kInterned = 12, kFlags = 13, kDescriptor = 60 };
enum Flags { kStateCleared = 1, kNeedsState = 2 };
enum Descriptor {
  kUuid = 1,
  kTrackName = 2,
  kParent = 5,
  kCounterDescriptor = 8,
  kChildOrdering = 11,
  kSiblingRank = 12
};
enum Ordering { kExplicit = 3 };
enum Event { kCategory = 3, kAnnotation = 4, kType = 9, kName = 10, kTrack = 11, kCounterValue = 44, kFlow = 47 };
enum Type { kBegin = 1, kEnd = 2, kInstant = 3, kCounter = 4 };
enum Annotation { kKey = 1, kBool = 2, kInt = 4, kDouble = 5, kEntry = 11, kElement = 12, kText = 17 };
enum Interned { kCategories = 1, kNames = 2, kKeys = 3, kTexts = 29 };
enum Entry { kIid = 1, kEntryText = 2 };
}  // namespace wire

// Upper bounds on what is written, since ProtoCursor checks none.
constexpr size_t kPacketBound = 128;
constexpr size_t kArgumentBound = 24;
constexpr size_t kOperationBound = 10 * kArgumentBound;
constexpr size_t kFlowBound = 10;

constexpr int kCountersRank = 100;  // After every Lane::track_order.

// With protozero in its place, an export takes a quarter longer.
class ProtoCursor {
 public:
  explicit ProtoCursor(char* at) : at_(at) {}

  [[gnu::always_inline]] void Number(int field, uint64_t value) {
    Varint(field << 3);
    Varint(value);
  }

  // As Number, and quicker for a value of several bytes. It may overwrite up to 7 bytes past its end.
  [[gnu::always_inline]] void LargeNumber(int field, uint64_t value) {
    if (value >> 56 != 0) return Number(field, value);
    Varint(field << 3);
    const int more = (std::bit_width(value | 1) - 1) / 7;
    // Each step halves the groups of bits, down to 7 in each byte.
    value = (value & 0x0fff'ffff) | (value & 0x00ff'ffff'f000'0000) << 4;
    value = (value & 0x0000'3fff'0000'3fff) | (value & 0x0fff'c000'0fff'c000) << 2;
    value = (value & 0x007f'007f'007f'007f) | (value & 0x3f80'3f80'3f80'3f80) << 1;
    value |= 0x8080'8080'8080'8080 & ((uint64_t{1} << 8 * more) - 1);
    std::memcpy(at_, &value, sizeof value);
    at_ += more + 1;
  }

  void Fixed64(int field, uint64_t value) {
    static_assert(std::endian::native == std::endian::little);
    Varint(field << 3 | 1);
    Bytes(&value, sizeof value);
  }

  void Text(int field, std::string_view text) {
    Varint(field << 3 | 2);
    Varint(text.size());
    Bytes(text.data(), text.size());
  }

  // Most messages' lengths fit one byte; the others are moved up once their length is known.
  [[gnu::always_inline]] void Message(int field, auto fill) {
    Varint(field << 3 | 2);
    char* const length_at = at_++;
    fill();
    const size_t length = at_ - length_at - 1;
    if (length >= 0x80) std::memmove(length_at + (std::bit_width(length) + 6) / 7, length_at + 1, length);
    at_ = length_at;
    Varint(length);
    at_ += length;
  }

  char* at() const { return at_; }

 private:
  [[gnu::always_inline]] void Varint(uint64_t value) {
    char* at = at_;  // A store through at_ might change at_ itself, for all that the compiler knows.
    for (; value >= 0x80; value >>= 7) *at++ = static_cast<char>(value | 0x80);
    *at++ = static_cast<char>(value);
    at_ = at;
  }

  void Bytes(const void* data, size_t size) {
    std::memcpy(at_, data, size);
    at_ += size;
  }

  char* at_;
};

class PerfettoSink final : public Sink {
 public:
  PerfettoSink(TraceBuffer& file, TraceSequence sequence) : file_(file), sequence_id_(sequence.index + 1) {
    Packet(0, wire::kStateCleared, [](ProtoCursor& /*out*/) {});
    for (size_t i = 0; i < Slice::kCategoryNames.size(); ++i)
      Define(wire::kCategories, i + 1, Slice::kCategoryNames[i]);
  }

  void DefineName(uint32_t id, std::string_view text) override { Define(wire::kNames, id, text); }

  void DefineGroup(const TrackGroup& group) override {
    Packet(group.name.size(), 0, [&](ProtoCursor& out) {
      out.Message(wire::kDescriptor, [&] {
        out.Number(wire::kUuid, GroupUuid(group));
        out.Text(wire::kTrackName, group.name);
        out.Number(wire::kChildOrdering, wire::kExplicit);
      });
    });
  }

  void DefineLane(const Lane& lane) override {
    // v47 knows no explicit order, and sorts tracks by name. Only a rank's tracks do not sort so by themselves.
    std::string name(lane.track_name);
    if (lane.group->rank >= 0) name = absl::StrCat(lane.track_order, " ", name);
    Packet(name.size(), 0, [&](ProtoCursor& out) {
      out.Message(wire::kDescriptor, [&] {
        out.Number(wire::kUuid, lane.id);
        out.Text(wire::kTrackName, name);
        out.Number(wire::kParent, GroupUuid(*lane.group));
        out.Number(wire::kSiblingRank, lane.track_order);
      });
    });
  }

  // Perfetto sorts events by time, and keeps the file's order among equal times. A flow goes from the earlier event
  // to the later, so it arrives with its slice's end: a transfer begins at the very time that its last peer does.
  // Flows are never terminated: with some 700,000 terminating ids, v47 takes minutes to load what else takes seconds.
  void Add(uint32_t lane, const Slice& slice) override {
    const bool instant = slice.duration_ns == 0;
    const auto arrive = [&](ProtoCursor& out) {
      for (const uint64_t id : slice.flows_in) out.Fixed64(wire::kFlow, id);
    };
    const size_t bound = slice.arguments.size() * kArgumentBound + slice.operations.size() * kOperationBound +
                         (slice.flows_out.size() + slice.flows_in.size()) * kFlowBound;
    Event(lane, slice.start_ns, instant ? wire::kInstant : wire::kBegin, bound, [&](ProtoCursor& out) {
      out.Number(wire::kName, slice.name);
      out.Number(wire::kCategory, slice.category + 1);
      for (const Slice::Argument& argument : slice.arguments) Annotate(out, wire::kAnnotation, argument);
      AnnotateOperations(out, slice.operations);
      for (const uint64_t id : slice.flows_out) out.Fixed64(wire::kFlow, id);
      if (instant) arrive(out);
    });
    for (size_t i = 0; i < slice.child_count; ++i) Add(lane, slice.children[i]);
    if (!instant) Event(lane, slice.start_ns + slice.duration_ns, wire::kEnd, bound, arrive);
  }

  // A group's counters lie in one track below its others, which the UI shows folded.
  void AddCounter(uint32_t number, const TrackGroup& group, std::string_view name,
                  std::span<const CounterPoint> points) override {
    const uint64_t parent = uint64_t{2} << 32 | group.order, uuid = uint64_t{3} << 32 | number;
    const auto define = [&](uint64_t own, uint64_t above, std::string_view text) {
      Packet(text.size(), 0, [&](ProtoCursor& out) {
        out.Message(wire::kDescriptor, [&] {
          out.Number(wire::kUuid, own);
          out.Text(wire::kTrackName, text);
          out.Number(wire::kParent, above);
          own == uuid ? out.Message(wire::kCounterDescriptor, [] {}) : out.Number(wire::kSiblingRank, kCountersRank);
        });
      });
    };
    if (std::exchange(counters_parent_, parent) != parent) define(parent, GroupUuid(group), "counters");
    define(uuid, parent, name);
    for (const CounterPoint& point : points) {
      Event(uuid, point.time_ns, wire::kCounter, 0,
            [&](ProtoCursor& out) { out.Fixed64(wire::kCounterValue, std::bit_cast<uint64_t>(point.value)); });
    }
  }

  void Finish() override {}

 private:
  using Table = absl::flat_hash_map<std::string, uint32_t>;
  struct Definition {
    int table;
    uint32_t id;
    std::string text;
  };

  static uint64_t GroupUuid(const TrackGroup& group) { return uint64_t{1} << 32 | group.order; }

  void Packet(size_t bound, int flags, auto fill) {
    ProtoCursor out(file_.Reserve(kPacketBound + bound));
    out.Message(wire::kPacket, [&] {
      out.Number(wire::kSequence, sequence_id_);
      if (flags != 0) out.Number(wire::kFlags, flags);
      fill(out);
    });
    if (undefined_.empty()) return file_.Advance(out.at());
    // The packet was the first to use some text, whose definition must come before it.
    const std::string packet(file_.Reserve(0), out.at());
    for (const Definition& entry : std::exchange(undefined_, {})) Define(entry.table, entry.id, entry.text);
    file_.Append(packet);
  }

  void Define(int table, uint32_t id, std::string_view text) {
    Packet(text.size(), wire::kNeedsState, [&](ProtoCursor& out) {
      out.Message(wire::kInterned, [&] {
        out.Message(table, [&] {
          out.Number(wire::kIid, id);
          out.Text(wire::kEntryText, text);
        });
      });
    });
  }

  void Event(uint64_t lane, int64_t time_ns, wire::Type type, size_t bound, auto fill) {
    Packet(bound, type == wire::kEnd ? 0 : wire::kNeedsState, [&](ProtoCursor& out) {
      out.LargeNumber(wire::kTimestamp, time_ns);
      out.Message(wire::kEvent, [&] {
        out.Number(wire::kType, type);
        out.Number(wire::kTrack, lane);
        fill(out);
      });
    });
  }

  uint32_t Intern(wire::Interned field, std::string_view text) {
    Table& table = field == wire::kKeys ? keys_ : texts_;
    const auto [entry, is_new] = table.try_emplace(absl::string_view(text.data(), text.size()), table.size() + 1);
    if (is_new) undefined_.push_back({field, entry->second, entry->first});
    return entry->second;
  }

  // Most texts come from a few addresses.
  uint32_t InternText(std::string_view text) {
    auto& [known, id] = recent_texts_[reinterpret_cast<uintptr_t>(text.data()) % recent_texts_.size()];
    if (known != text) known = text, id = Intern(wire::kTexts, text);
    return id;
  }

  // Keys are literals, so an address stands for its text.
  uint32_t InternKey(std::string_view key) {
    auto& [known, id] = recent_keys_[reinterpret_cast<uintptr_t>(key.data()) % recent_keys_.size()];
    if (known != key.data()) known = key.data(), id = Intern(wire::kKeys, key);
    return id;
  }

  void Annotate(ProtoCursor& out, int field, const Slice::Argument& argument) {
    const auto& value = argument.value;
    const auto* text = std::get_if<std::string_view>(&value);
    if (std::holds_alternative<std::monostate>(value) || (text != nullptr && text->empty())) return;
    out.Message(field, [&] {
      out.Number(wire::kKey, InternKey(argument.key));
      if (text != nullptr) out.Number(wire::kText, InternText(*text));
      if (const auto* flag = std::get_if<bool>(&value)) out.Number(wire::kBool, *flag ? 1 : 0);
      if (const auto* integer = std::get_if<int64_t>(&value)) out.Number(wire::kInt, *integer);
      if (const auto* real = std::get_if<double>(&value)) out.Fixed64(wire::kDouble, std::bit_cast<uint64_t>(*real));
    });
  }

  void AnnotateOperation(ProtoCursor& out, int field, const Slice::Operation& operation) {
    Annotate(out, field, {"function", operation.function});
    Annotate(out, field, {"bytes", static_cast<int64_t>(operation.bytes)});
    Annotate(out, field, {"sequence", static_cast<int64_t>(operation.sequence)});
    Annotate(out, field, {"algorithm", operation.algorithm});
    Annotate(out, field, {"protocol", operation.protocol});
    if (operation.peer >= 0) Annotate(out, field, {"peer", int64_t{operation.peer}});
    if (operation.communicator == nullptr) return;
    Annotate(out, field, {"communicator", operation.communicator->hash});
    Annotate(out, field, {"group", operation.communicator->member_list});
  }

  void AnnotateOperations(ProtoCursor& out, std::span<const Slice::Operation> operations) {
    if (operations.empty()) return;
    if (operations.size() == 1) return AnnotateOperation(out, wire::kAnnotation, operations.front());
    out.Message(wire::kAnnotation, [&] {
      out.Number(wire::kKey, InternKey("operations"));
      for (const Slice::Operation& operation : operations) {
        out.Message(wire::kElement, [&] { AnnotateOperation(out, wire::kEntry, operation); });
      }
    });
  }

  TraceBuffer& file_;
  const uint32_t sequence_id_;
  uint64_t counters_parent_ = 0;
  Table keys_;
  Table texts_;
  std::array<std::pair<const char*, uint32_t>, 256> recent_keys_{};
  std::array<std::pair<std::string, uint32_t>, 251> recent_texts_{};
  std::vector<Definition> undefined_;
};

}  // namespace

std::unique_ptr<Sink> MakePerfettoSink(TraceBuffer& file, TraceSequence sequence) {
  return std::make_unique<PerfettoSink>(file, sequence);
}

}  // namespace ndtrace
