// Perfetto's protobuf format: a Trace is a run of TracePackets. Field numbers are those of protos/perfetto/trace/.
//
// Track groups are plain tracks, not processes: the UI sorts processes by how many slices they have, but these by name.
// Sibling tracks of one name are drawn as one row, which is what lanes need.

#include <cstring>
#include <protozero/basic_pbf_writer.hpp>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "daemon/output/export/sink.h"

namespace ndtrace {

// Room for one packet in the file's buffer. Writing through protozero's own buffer types is slower.
struct PacketBuffer {
  char* data;
  size_t size = 0;
};

}  // namespace ndtrace

// Each function sets `size` before it stores bytes, which the compiler must assume to overlap it.
template <>
struct protozero::buffer_customization<ndtrace::PacketBuffer> {
  using Buffer = ndtrace::PacketBuffer;

  static char* Extend(Buffer* buffer, size_t count) {
    return buffer->data + std::exchange(buffer->size, buffer->size + count);
  }
  static size_t size(const Buffer* buffer) { return buffer->size; }
  static char* at_pos(Buffer* buffer, size_t position) { return buffer->data + position; }
  static void push_back(Buffer* buffer, char byte) { *Extend(buffer, 1) = byte; }
  static void append(Buffer* buffer, const char* data, size_t count) {
    std::memcpy(Extend(buffer, count), data, count);
  }
  static void append_zeros(Buffer* buffer, size_t count) { std::memset(Extend(buffer, count), 0, count); }
  static void resize(Buffer* buffer, size_t size) { buffer->size = size; }
  static void reserve_additional(Buffer* /*buffer*/, size_t /*count*/) {}
  static void erase_range(Buffer* buffer, size_t from, size_t to) {
    buffer->size -= to - from;
    std::memmove(buffer->data + from, buffer->data + to, buffer->size - from);
  }
};

namespace ndtrace {
namespace {

namespace wire {
enum Trace { kPacket = 1 };
enum Packet { kTimestamp = 8, kSequence = 10, kEvent = 11, kInterned = 12, kFlags = 13, kDescriptor = 60 };
enum Flags { kStateCleared = 1, kNeedsState = 2 };
enum Descriptor { kUuid = 1, kTrackName = 2, kParent = 5, kChildOrdering = 11, kSiblingRank = 12 };
enum Ordering { kExplicit = 3 };
enum Event { kCategory = 3, kAnnotation = 4, kType = 9, kName = 10, kTrack = 11, kFlow = 47 };
enum Type { kBegin = 1, kEnd = 2, kInstant = 3 };
enum Annotation { kKey = 1, kBool = 2, kInt = 4, kDouble = 5, kEntry = 11, kElement = 12, kText = 17 };
enum Interned { kCategories = 1, kNames = 2, kKeys = 3, kTexts = 29 };
enum Entry { kIid = 1, kEntryText = 2 };
}  // namespace wire

// Upper bounds on what is written, since PacketBuffer checks none.
constexpr size_t kPacketBound = 128;
constexpr size_t kArgumentBound = 24;
constexpr size_t kOperationBound = 10 * kArgumentBound;
constexpr size_t kFlowBound = 10;

using ProtoWriter = protozero::basic_pbf_writer<PacketBuffer>;

void AddMessage(ProtoWriter& parent, int field, auto fill) {
  ProtoWriter message(parent, field);
  fill(message);
}

class PerfettoSink final : public Sink {
 public:
  explicit PerfettoSink(TraceFile& file) : file_(file) {
    Packet(0, wire::kStateCleared, [](ProtoWriter& /*out*/) {});
    for (size_t i = 0; i < Slice::kCategoryNames.size(); ++i)
      Define(wire::kCategories, i + 1, Slice::kCategoryNames[i]);
  }

  void DefineName(uint32_t id, std::string_view text) override { Define(wire::kNames, id, text); }

  void DefineGroup(const TrackGroup& group) override {
    Packet(group.name.size(), 0, [&](ProtoWriter& out) {
      AddMessage(out, wire::kDescriptor, [&](ProtoWriter& out) {
        out.add_uint64(wire::kUuid, GroupUuid(group));
        out.add_string(wire::kTrackName, group.name.data(), group.name.size());
        out.add_uint64(wire::kChildOrdering, wire::kExplicit);
      });
    });
  }

  void DefineLane(const Lane& lane) override {
    // v47 knows no explicit order, and sorts tracks by name. Only a rank's tracks do not sort so by themselves.
    std::string name(lane.track_name);
    if (lane.group->rank >= 0) name = absl::StrCat(lane.track_order, " ", name);
    Packet(name.size(), 0, [&](ProtoWriter& out) {
      AddMessage(out, wire::kDescriptor, [&](ProtoWriter& out) {
        out.add_uint64(wire::kUuid, lane.id);
        out.add_string(wire::kTrackName, name.data(), name.size());
        out.add_uint64(wire::kParent, GroupUuid(*lane.group));
        out.add_uint64(wire::kSiblingRank, lane.track_order);
      });
    });
  }

  // Perfetto sorts events by time, and keeps the file's order among equal times. A flow goes from the earlier event
  // to the later, so it arrives with its slice's end: a transfer begins at the very time that its last peer does.
  // Flows are never terminated: with some 700,000 terminating ids, v47 takes minutes to load what else takes seconds.
  [[gnu::flatten]] void Add(uint32_t lane, const Slice& slice) override {
    const bool instant = slice.duration_ns == 0;
    const auto arrive = [&](ProtoWriter& out) {
      for (const uint64_t id : slice.flows_in) out.add_fixed64(wire::kFlow, id);
    };
    const size_t bound = slice.arguments.size() * kArgumentBound + slice.operations.size() * kOperationBound +
                         (slice.flows_out.size() + slice.flows_in.size()) * kFlowBound;
    Event(lane, slice.start_ns, instant ? wire::kInstant : wire::kBegin, bound, [&](ProtoWriter& out) {
      out.add_uint64(wire::kName, slice.name);
      out.add_uint64(wire::kCategory, slice.category + 1);
      for (const Slice::Argument& argument : slice.arguments) Annotate(out, wire::kAnnotation, argument);
      AnnotateOperations(out, slice.operations);
      for (const uint64_t id : slice.flows_out) out.add_fixed64(wire::kFlow, id);
      if (instant) arrive(out);
    });
    for (size_t i = 0; i < slice.child_count; ++i) Add(lane, slice.children[i]);
    if (!instant) Event(lane, slice.start_ns + slice.duration_ns, wire::kEnd, bound, arrive);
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
    PacketBuffer buffer{file_.Reserve(kPacketBound + bound)};
    ProtoWriter out(buffer);
    AddMessage(out, wire::kPacket, [&](ProtoWriter& out) {
      out.add_uint64(wire::kSequence, 1);
      if (flags != 0) out.add_uint64(wire::kFlags, flags);
      fill(out);
    });
    if (undefined_.empty()) return file_.Advance(buffer.data + buffer.size);
    // The packet was the first to use some text, whose definition must come before it.
    const std::string packet(buffer.data, buffer.size);
    for (const Definition& entry : std::exchange(undefined_, {})) Define(entry.table, entry.id, entry.text);
    file_.Append(packet);
  }

  void Define(int table, uint32_t id, std::string_view text) {
    Packet(text.size(), wire::kNeedsState, [&](ProtoWriter& out) {
      AddMessage(out, wire::kInterned, [&](ProtoWriter& out) {
        AddMessage(out, table, [&](ProtoWriter& out) {
          out.add_uint64(wire::kIid, id);
          out.add_string(wire::kEntryText, text.data(), text.size());
        });
      });
    });
  }

  void Event(uint32_t lane, int64_t time_ns, wire::Type type, size_t bound, auto fill) {
    Packet(bound, type == wire::kEnd ? 0 : wire::kNeedsState, [&](ProtoWriter& out) {
      out.add_uint64(wire::kTimestamp, time_ns);
      AddMessage(out, wire::kEvent, [&](ProtoWriter& out) {
        out.add_uint64(wire::kType, type);
        out.add_uint64(wire::kTrack, lane);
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

  // Keys are literals, so an address stands for its text.
  uint32_t InternKey(std::string_view key) {
    auto& [known, id] = recent_keys_[reinterpret_cast<uintptr_t>(key.data()) % recent_keys_.size()];
    if (known != key.data()) known = key.data(), id = Intern(wire::kKeys, key);
    return id;
  }

  void Annotate(ProtoWriter& out, int field, const Slice::Argument& argument) {
    const auto& value = argument.value;
    const auto* text = std::get_if<std::string_view>(&value);
    if (std::holds_alternative<std::monostate>(value) || (text != nullptr && text->empty())) return;
    AddMessage(out, field, [&](ProtoWriter& out) {
      out.add_uint64(wire::kKey, InternKey(argument.key));
      if (text != nullptr) out.add_uint64(wire::kText, Intern(wire::kTexts, *text));
      if (const auto* flag = std::get_if<bool>(&value)) out.add_uint64(wire::kBool, *flag ? 1 : 0);
      if (const auto* integer = std::get_if<int64_t>(&value)) out.add_int64(wire::kInt, *integer);
      if (const auto* real = std::get_if<double>(&value)) out.add_double(wire::kDouble, *real);
    });
  }

  void AnnotateOperation(ProtoWriter& out, int field, const Slice::Operation& operation) {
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

  void AnnotateOperations(ProtoWriter& out, std::span<const Slice::Operation> operations) {
    if (operations.empty()) return;
    if (operations.size() == 1) return AnnotateOperation(out, wire::kAnnotation, operations.front());
    AddMessage(out, wire::kAnnotation, [&](ProtoWriter& out) {
      out.add_uint64(wire::kKey, InternKey("operations"));
      for (const Slice::Operation& operation : operations) {
        AddMessage(out, wire::kElement, [&](ProtoWriter& out) { AnnotateOperation(out, wire::kEntry, operation); });
      }
    });
  }

  TraceFile& file_;
  Table keys_;
  Table texts_;
  std::array<std::pair<const char*, uint32_t>, 256> recent_keys_{};
  std::vector<Definition> undefined_;
};

}  // namespace

std::unique_ptr<Sink> MakePerfettoSink(TraceFile& file) { return std::make_unique<PerfettoSink>(file); }

}  // namespace ndtrace
