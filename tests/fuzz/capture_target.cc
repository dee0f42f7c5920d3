// The capture reader, through to the report. An input lists what a capture's files hold in the plain, and the real
// writer adds compression and checksums. Damage is then done to the finished bytes.

#include <fstream>

#include "base/clock.h"
#include "daemon/digest/digest_file.h"
#include "daemon/timeline/summary_writer.h"
#include "tests/fuzz/captures.h"

namespace ndtrace::fuzz {
namespace {

constexpr int kMostRanksInFull = 3;

// Lower numbers are block types. A manifest begins a part, and any other block is added to the open file.
enum CaptureField : uint32_t {
  kSegmentOf = 10,  // Opens a new file of that instance.
  kDigestOf,
  kCutAt,  // These two close the open file, and take an offset in it.
  kFlipAt,
  kEarliest,  // The time that later blocks state, in place of their own.
  kExtra,
  kSummaryRows,  // The number of this type of block is taken.
};

template <typename Message>
TimeRange StartsIn(const std::string& bytes) {
  Message message;
  return message.ParseFromString(bytes) ? Measure(message).value_or(Extent()).starts : TimeRange();
}

class CaptureWriter {
 public:
  explicit CaptureWriter(fs::path folder) : folder_(std::move(folder)) {}

  void Take(const Field& field) {
    if (field.number == pb::BLOCK_MANIFEST) {
      fs::create_directories(part_ = folder_ / PartName(++parts_));
      Open(part_ / "manifest");
    }
    if (part_.empty()) return;
    if (field.number == kSegmentOf) Open(SegmentPath(part_, field.value, segments_++));
    if (field.number == kDigestOf) Open(DigestPath(part_, field.value));
    if (field.number == kEarliest) stated_ = {static_cast<int64_t>(field.value), static_cast<int64_t>(field.value)};
    if (!writer_) return;
    if (field.number < kSegmentOf) Append(static_cast<pb::BlockType>(field.number), field.bytes);
    if (field.number == kSummaryRows) Append(pb::BLOCK_SUMMARY_ROWS, field.bytes);
    if (field.number == kCutAt || field.number == kFlipAt) Damage(field.number, field.value % writer_->bytes());
  }

 private:
  void Open(const fs::path& path) {
    unlink((path_ = path).c_str());
    writer_ = BlockWriter::Create(path).value();
  }

  void Append(pb::BlockType type, const std::string& bytes) {
    const TimeRange times = type == pb::BLOCK_LAUNCHES ? StartsIn<pb::Launches>(bytes)
                            : type == pb::BLOCK_DEVICE ? StartsIn<pb::DeviceRecords>(bytes)
                                                       : TimeRange();
    RawMessage message;
    message.ParseFromString(bytes);
    RequireOk(writer_->Append(type, message, stated_.value_or(times)));
  }

  void Damage(uint32_t how, uint64_t offset) {
    writer_.reset();
    if (how == kCutAt) return fs::resize_file(path_, offset);
    std::fstream file(path_);
    const auto flipped = static_cast<char>(file.seekg(offset).get() ^ 1);
    file.seekp(offset).put(flipped);
  }

  const fs::path folder_;
  fs::path part_;
  fs::path path_;
  uint64_t parts_ = 0;
  uint32_t segments_ = 0;
  std::optional<BlockWriter> writer_;
  std::optional<TimeRange> stated_;
};

void DecodeProcesses(const fs::path& folder) {
  const absl::StatusOr<Capture> capture = OpenCapture(folder);
  NoteOutcome(capture.status());
  if (!capture.ok()) return;
  for (const Part& part : capture->parts) {
    for (const ProcessFiles& files : part.processes) {
      const absl::StatusOr<std::vector<LazyDigest>> digests = OpenDigests(files);
      NoteOutcome(digests.status());
      for (size_t i = 0; digests.ok() && i < digests->size(); ++i) NoteOutcome((*digests)[i].ReadRows().status());
    }
  }
}

// One file with its part's manifest.
void KeepOneFile(std::string& input, Random& random) {
  Fields fields = ParseFields(input).value_or(Fields());
  const auto opens = [](const Field& field) {
    return field.number == kSegmentOf || field.number == kDigestOf || field.number == pb::BLOCK_MANIFEST;
  };
  const size_t files = std::ranges::count_if(fields, opens);
  if (files <= 2) return;
  const size_t chosen = 2 + random() % (files - 1);
  Fields kept;
  for (size_t file = 0; Field & field : fields) {
    file += opens(field);
    if (field.number == pb::BLOCK_MANIFEST && file <= chosen) kept.clear();
    if (file == chosen || (file < chosen && field.number == pb::BLOCK_MANIFEST)) kept.push_back(std::move(field));
  }
  input = JoinFields(kept);
}

void RunCapture(std::string_view input, Depth depth, const fs::path& folder) {
  CaptureWriter writer(folder);
  Extra extra = Extra::kNothing;
  for (const Field& field : ParseFields(input).value_or(Fields())) {
    writer.Take(field);
    if (field.number == kExtra) extra = static_cast<Extra>(field.value % static_cast<int>(Extra::kCount));
  }
  if (depth == kDecode) return DecodeProcesses(folder);
  const absl::StatusOr<Timeline> timeline = Timeline::Open(folder, {.most_ranks_in_full = kMostRanksInFull});
  NoteOutcome(timeline.status());
  if (timeline.ok() && depth == kReport) CheckOutputs(*timeline, extra, folder);
}

// What a cluster's daemons write, and the simulator does not.
pb::Manifest WithRosterAndProbes(const Capture& capture, int place) {
  pb::Manifest manifest = capture.parts[place].manifest;
  for (const Part& part : capture.parts) manifest.mutable_roster()->add_entries()->set_host(part.manifest.host());
  manifest.set_place(place);
  manifest.set_launch("job");
  manifest.add_notes("A note.");
  if (place == 0) return manifest;
  manifest.mutable_probes()->set_reference(capture.parts[0].manifest.clock_id());
  for (int i = 0; i < 3; ++i) {
    pb::ClockExchange& exchange = *manifest.mutable_probes()->add_exchanges();
    exchange.set_sent_ns(manifest.begin_ns() + i * 100 * kMillisecond);
    exchange.set_elapsed_ns(50 * kMicrosecond);
    exchange.set_most_ns(25 * kMicrosecond);
    exchange.set_least_ns(-25 * kMicrosecond);
  }
  return manifest;
}

std::vector<std::string> CaptureSeeds(const fs::path& folder) {
  std::vector<std::string> seeds;
  for (const fs::path& path : SimulateCaptures(folder)) {
    const Capture capture = OpenCapture(path).value();
    for (const Part& part : capture.parts)
      RequireOk(WriteSummaries(part.folder, {.most_ranks_in_full = kMostRanksInFull}));
    for (const bool segments : {false, true}) {
      Fields fields = {Field::Number(kExtra, seeds.size())};
      for (int place = 0; place < capture.parts.size(); ++place) {
        const Part& part = capture.parts[place];
        const pb::Manifest manifest = segments ? WithRosterAndProbes(capture, place) : part.manifest;
        fields.push_back(Field::Bytes(pb::BLOCK_MANIFEST, manifest.SerializeAsString()));
        for (const ProcessFiles& files : part.processes) {
          for (const fs::path& file : segments ? files.segments : std::vector{files.digest}) {
            fields.push_back(Field::Number(segments ? kSegmentOf : kDigestOf, files.instance));
            for (Field& block : BlocksOf(file)) {
              if (block.number == pb::BLOCK_SUMMARY_ROWS) block.number = kSummaryRows;
              fields.push_back(std::move(block));
            }
          }
        }
      }
      seeds.push_back(JoinFields(fields));
    }
  }
  return seeds;
}

}  // namespace

const Target kCaptureTarget = {"capture", RunCapture, CaptureSeeds, MutateMessage, KeepOneFile};

}  // namespace ndtrace::fuzz
