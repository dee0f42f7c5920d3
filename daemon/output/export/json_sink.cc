// Chrome's Trace Event JSON, one event a line. Track groups are processes and lanes are threads, with made-up numbers.

#include <algorithm>
#include <charconv>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/text.h"
#include "daemon/output/export/sink.h"

namespace ndtrace {
namespace {

class JsonSink final : public Sink {
 public:
  explicit JsonSink(TraceBuffer& file) : file_(file) { Put(R"({"displayTimeUnit":"ns","traceEvents":[)"); }

  void DefineName(uint32_t id, std::string_view text) override {
    names_.resize(id + 1);
    names_[id] = JsonString(text);
  }

  void DefineGroup(const TrackGroup& group) override {
    Describe("process", absl::StrCat(R"("pid":)", group.order), group.name, group.order);
  }

  void DefineLane(const Lane& lane) override {
    // Perfetto sorts threads by number. Lanes past a track order's share of numbers go below all others.
    constexpr uint32_t kShare = 1000;
    const uint32_t count = lane_counts_[{lane.group->order, lane.track_order}]++;
    const uint32_t tid = count < kShare ? lane.track_order * kShare + count : 10 * kShare + lane.id;
    lanes_.resize(lane.id + 1);
    lanes_[lane.id] = {absl::StrCat(R"("pid":)", lane.group->order, R"(,"tid":)", tid), lane.group->rank};
    std::string name(lane.track_name);
    if (lane.number > 0) absl::StrAppend(&name, " (", lane.number + 1, ")");
    Describe("thread", lanes_[lane.id].place, name, tid);
  }

  void Add(uint32_t lane, const Slice& slice) override {
    BeginEvent();
    Put(R"({"ph":"X","cat":")", Slice::kCategoryNames[slice.category], R"(","name":)", names_[slice.name], ",",
        lanes_[lane].place, R"(,"ts":)", Time{slice.start_ns}, R"(,"dur":)", Time{slice.duration_ns},
        R"(,"args":{"rank":)");
    lanes_[lane].rank >= 0 ? Put(lanes_[lane].rank) : Put("null");
    for (const Slice::Argument& argument : slice.arguments) {
      Put(",\"", argument.key, "\":");
      std::visit([this](const auto& value) { PutValue(value); }, argument.value);
    }
    if (slice.category == Slice::kNccl) PutOperations(slice.operations);
    Put("}}");
    const FlowEnd end = {slice.start_ns, slice.start_ns + slice.duration_ns, lane, slice.category};
    for (const uint64_t id : slice.flows_out) {
      if (const auto to = arriving_.extract(id)) {
        PutFlow(end, to.mapped());
      } else {
        leaving_[id] = end;
      }
    }
    for (const uint64_t id : slice.flows_in) {
      if (const auto from = leaving_.extract(id)) {
        PutFlow(from.mapped(), end);
      } else {
        arriving_[id] = end;
      }
    }
    for (size_t i = 0; i < slice.child_count; ++i) Add(lane, slice.children[i]);
  }

  void AddCounter(uint32_t /*number*/, const TrackGroup& group, std::string_view name,
                  std::span<const CounterPoint> points) override {
    const std::string quoted = JsonString(name);
    for (const CounterPoint& point : points) {
      BeginEvent();
      Put(R"({"ph":"C","name":)", quoted, R"(,"pid":)", group.order, R"(,"ts":)", Time{point.time_ns},
          R"(,"args":{"value":)", point.value, "}}");
    }
  }

  void Finish() override { Put("\n]}\n"); }

 private:
  struct Time {
    int64_t ns;
  };
  struct Thread {
    std::string place;
    int rank;
  };
  struct FlowEnd {
    int64_t start_ns;
    int64_t end_ns;
    uint32_t lane;
    Slice::Category category;
  };

  void Put(const auto&... pieces) { (PutPiece(pieces), ...); }
  void PutPiece(std::string_view text) { file_.Append(text); }

  template <typename Number>
  requires std::is_arithmetic_v<Number>
  void PutPiece(Number number) {
    constexpr size_t kLongest = 32;
    char* const at = file_.Reserve(kLongest);
    file_.Advance(std::to_chars(at, at + kLongest, number).ptr);
  }

  // Microseconds, from integers alone.
  void PutPiece(Time time) {
    const int rest = time.ns % 1000;
    const char decimals[] = {'.', static_cast<char>('0' + rest / 100), static_cast<char>('0' + rest / 10 % 10),
                             static_cast<char>('0' + rest % 10)};
    Put(time.ns / 1000, std::string_view(decimals, sizeof decimals));
    // Perfetto v47 multiplies a double by 1000 and truncates. Where that would lose a nanosecond, and make neighbours
    // overlap, a tenth of one is added.
    if (static_cast<int64_t>(static_cast<double>(time.ns) / 1000 * 1000) < time.ns) Put("1");
  }

  void PutValue(std::monostate /*unknown*/) { Put("null"); }
  void PutValue(bool flag) { Put(flag ? "true" : "false"); }
  void PutValue(std::string_view text) {
    text.find_first_of("\\\"") == std::string_view::npos ? Put("\"", text, "\"") : Put(JsonString(text));
  }
  void PutValue(auto number) { Put(number); }

  void BeginEvent() { Put(std::exchange(begun_, true) ? ",\n" : "\n"); }

  void Describe(std::string_view kind, std::string_view place, std::string_view name, uint32_t order) {
    BeginEvent();
    Put(R"({"ph":"M","name":")", kind, R"(_name",)", place, R"(,"args":{"name":)", JsonString(name), "}}");
    BeginEvent();
    Put(R"({"ph":"M","name":")", kind, R"(_sort_index",)", place, R"(,"args":{"sort_index":)", order, "}}");
  }

  void PutOperations(std::span<const Slice::Operation> operations) {
    Put(R"(,"operations":[)");
    for (const Slice::Operation& operation : operations) {
      Put(&operation == operations.data() ? "" : ",", R"({"function":")", operation.function, R"(","bytes":)",
          operation.bytes, R"(,"sequence":)", operation.sequence);
      if (operation.communicator != nullptr) {
        Put(R"(,"communicator":")", operation.communicator->hash, R"(","group":[)",
            absl::StrJoin(operation.communicator->members, ","), "]");
      }
      if (operation.peer >= 0) Put(R"(,"peer":)", int{operation.peer});
      if (!operation.algorithm.empty()) Put(R"(,"algorithm":")", operation.algorithm, "\"");
      if (!operation.protocol.empty()) Put(R"(,"protocol":")", operation.protocol, "\"");
      Put("}");
    }
    Put("]");
  }

  // Each end binds to the slice that is open on its thread at its time, and the second must be the later.
  void PutFlow(const FlowEnd& from, const FlowEnd& to) {
    const int64_t arrival_ns = std::max(to.start_ns, from.start_ns + 1);
    if (arrival_ns > std::max(to.start_ns, to.end_ns - 1)) return;
    const std::string_view kind = from.category == Slice::kLaunch ? "launch" : "peer";
    const auto put = [&](std::string_view phase, uint32_t lane, int64_t time_ns) {
      BeginEvent();
      Put(phase, R"(,"cat":"arrow","name":")", kind, R"(","id":)", flows_, ",", lanes_[lane].place, R"(,"ts":)",
          Time{time_ns}, "}");
    };
    ++flows_;
    put(R"({"ph":"s")", from.lane, from.start_ns);
    put(R"({"ph":"f","bp":"e")", to.lane, arrival_ns);
  }

  TraceBuffer& file_;
  bool begun_ = false;
  uint64_t flows_ = 0;
  std::vector<std::string> names_;
  std::vector<Thread> lanes_;
  absl::flat_hash_map<std::pair<uint32_t, int>, uint32_t> lane_counts_;
  absl::flat_hash_map<uint64_t, FlowEnd> leaving_;
  absl::flat_hash_map<uint64_t, FlowEnd> arriving_;
};

}  // namespace

std::unique_ptr<Sink> MakeJsonSink(TraceBuffer& file) { return std::make_unique<JsonSink>(file); }

}  // namespace ndtrace
