#include "daemon/import/sorted_rows.h"

#include <fcntl.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <queue>

#include "absl/strings/str_cat.h"
#include "base/fd.h"
#include "base/status.h"
#include "daemon/store/wild_times.h"

namespace ndtrace {
namespace {

constexpr size_t kStreamedBlockRows = 16'384;

int64_t TimeOfRow(const Activity& activity) { return activity.start; }
int64_t TimeOfRow(const Launch& launch) { return launch.time_ns; }

absl::Status ScratchError(int error) {
  return absl::UnavailableError(
      absl::StrCat("needs a temporary file to be sorted in, which failed: ", std::generic_category().message(error),
                   "; set TMPDIR to a folder with room"));
}

// `transfer` is pread or pwrite.
absl::Status TransferAll(auto transfer, int fd, void* data, size_t bytes, uint64_t offset) {
  for (size_t done = 0; done < bytes;) {
    const ssize_t count = transfer(fd, static_cast<char*>(data) + done, bytes - done, offset + done);
    if (count <= 0) return ScratchError(count == 0 ? EIO : errno);
    done += count;
  }
  return absl::OkStatus();
}

}  // namespace

template <typename Row>
struct SortedRows<Row>::State {
  // Sorted rows in the file, counted in rows.
  struct Run {
    uint64_t first = 0;
    uint64_t count = 0;
  };
  struct List {
    std::vector<Row> rows;
    std::vector<Run> runs;
    std::vector<uint32_t> wild;
  };
  struct Cursor {
    Run unread;
    std::vector<Row> rows;
    size_t next = 0;
  };

  static void Sort(List& list) {
    if constexpr (std::is_same_v<Row, Activity>) {
      for (const Activity& wild : RemoveOutOfStreamOrder(list.rows)) list.wild.push_back(wild.correlation);
    }
    const auto earlier = [](const Row& a, const Row& b) { return TimeOfRow(a) < TimeOfRow(b); };
    if (!std::is_sorted(list.rows.begin(), list.rows.end(), earlier)) {
      std::stable_sort(list.rows.begin(), list.rows.end(), earlier);
    }
  }

  absl::Status WriteRuns() {
    if (!file.valid()) {
      std::error_code error;
      std::string name = std::filesystem::temp_directory_path(error) / "ndtrace-import-XXXXXX";
      if (error) return ScratchError(error.value());
      file = Fd(mkostemp(name.data(), O_CLOEXEC));
      if (!file.valid()) return ScratchError(errno);
      unlink(name.c_str());
    }
    for (List& list : lists) {
      Sort(list);
      std::vector<Row> rows = std::exchange(list.rows, {});
      if (rows.empty()) continue;
      NDT_RETURN_IF_ERROR(
          TransferAll(pwrite, file.get(), rows.data(), rows.size() * sizeof(Row), written * sizeof(Row)));
      list.runs.push_back({written, rows.size()});
      written += rows.size();
    }
    held = 0;
    return absl::OkStatus();
  }

  absl::Status Merge(const List& list, const std::function<absl::Status(std::span<const Row>)>& consume) const {
    if (list.runs.empty()) return consume(list.rows);
    const size_t rows_per_read = std::clamp<size_t>(most_held / list.runs.size(), 16, 4096);
    std::vector<Cursor> cursors;
    cursors.reserve(list.runs.size() + 1);
    for (const Run& run : list.runs) cursors.push_back({run});
    cursors.push_back({{}, list.rows});
    using Head = std::pair<int64_t, size_t>;  // The time of a cursor's next row, and its index.
    std::priority_queue<Head, std::vector<Head>, std::greater<>> heads;
    const auto offer = [&](size_t index) {
      auto& [unread, rows, next] = cursors[index];
      if (next == rows.size()) {
        rows.resize(std::min<uint64_t>(unread.count, rows_per_read));
        NDT_RETURN_IF_ERROR(
            TransferAll(pread, file.get(), rows.data(), rows.size() * sizeof(Row), unread.first * sizeof(Row)));
        unread = {unread.first + rows.size(), unread.count - rows.size()};
        next = 0;
      }
      if (!rows.empty()) heads.emplace(TimeOfRow(rows[next]), index);
      return absl::OkStatus();
    };
    for (size_t index = 0; index < cursors.size(); ++index) NDT_RETURN_IF_ERROR(offer(index));
    std::vector<Row> block;
    while (!heads.empty()) {
      const size_t index = heads.top().second;
      heads.pop();
      block.push_back(cursors[index].rows[cursors[index].next++]);
      NDT_RETURN_IF_ERROR(offer(index));
      if (block.size() < kStreamedBlockRows && !heads.empty()) continue;
      NDT_RETURN_IF_ERROR(consume(block));
      block.clear();
    }
    return absl::OkStatus();
  }

  List& ListAt(size_t index) {
    if (index >= lists.size()) lists.resize(index + 1);
    return lists[index];
  }

  size_t most_held = 0;
  size_t held = 0;
  std::vector<List> lists;
  Fd file;
  uint64_t written = 0;
};

template <typename Row>
SortedRows<Row>::SortedRows(size_t rows_in_memory) : state_(std::make_shared<State>()) {
  state_->most_held = rows_in_memory;
}

template <typename Row>
absl::Status SortedRows<Row>::Add(size_t list, const Row& row) {
  state_->ListAt(list).rows.push_back(row);
  return ++state_->held < state_->most_held ? absl::OkStatus() : state_->WriteRuns();
}

template <typename Row>
bool SortedRows<Row>::Has(size_t list) const {
  return !state_->ListAt(list).rows.empty() || !state_->ListAt(list).runs.empty();
}

template <typename Row>
RowStream<Row> SortedRows<Row>::Stream(size_t list) {
  State::Sort(state_->ListAt(list));
  return [state = state_, list](const auto& consume) { return state->Merge(state->lists[list], consume); };
}

template <typename Row>
const std::vector<uint32_t>& SortedRows<Row>::WildActivities(size_t list) const {
  return state_->ListAt(list).wild;
}

template class SortedRows<Activity>;
template class SortedRows<Launch>;

absl::flat_hash_set<uint32_t> StreamActivities(SortedRows<Activity>& activities, size_t list, RankTrace& rank,
                                               CountedNotes& notes) {
  rank.activity_stream = activities.Stream(list);
  const std::vector<uint32_t>& wild = activities.WildActivities(list);
  rank.lost_activities += wild.size();
  if (rank.lost_activities > 0) {
    notes["kernel(s), copies or memsets with no usable time were left out"] += rank.lost_activities;
  }
  return {wild.begin(), wild.end()};
}

}  // namespace ndtrace
