#include "daemon/node/history/store.h"

#include <algorithm>
#include <deque>
#include <map>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "base/status.h"
#include "base/text.h"

namespace ndtrace {
namespace {

constexpr int64_t kWriteRetryNs = 2 * kSecond;
constexpr int64_t kExpireEveryNs = 3600 * kSecond;
constexpr absl::Duration kLastWriteWait = absl::Seconds(3);
constexpr size_t kEarlierJobs = 1024;
// A transaction's pages should fit SQLite's cache, so that the file does not grow before it has been shrunk.
constexpr size_t kTransactionBytes = size_t{512} << 10;

using SharedRow = std::shared_ptr<const HistoryRow>;

size_t QueuedBytes(const HistoryRow& row) { return sizeof row + row.name.size() + row.body.size(); }

}  // namespace

class HistoryStore::Worker {
 public:
  Worker(std::filesystem::path file, HistoryOptions options, const Limits& limits)
      : file_(std::move(file)), options_(std::move(options)), limits_(limits) {}

  void Run() {
    pthread_setname_np(pthread_self(), "ndtrace-sqlite");
    LoadEarlierJobs();
    for (bool last = false; !last;) {
      std::vector<SharedRow> rows;
      std::shared_ptr<PendingRead> read;
      bool writes = false;
      {
        const absl::MutexLock lock(&mutex_);
        busy_since_ns_.reset();
        while (!stopping_ && reads_.empty() && MonotonicNs() < WriteDueNs()) {
          changed_.WaitWithTimeout(&mutex_, absl::Nanoseconds(WriteDueNs() - MonotonicNs()));
        }
        busy_since_ns_ = MonotonicNs();
        writes = stopping_ || MonotonicNs() >= WriteDueNs();
        if (writes) rows = NextTransaction();
        last = stopping_ && (rows.size() == queue_.size() || !state_.problem.empty());
        if (!reads_.empty()) read = reads_.front();
        if (read) reads_.pop_front();
      }
      if (writes) Write(rows);
      if (read) Serve(*read);
    }
    database_.reset();
    const absl::MutexLock lock(&mutex_);
    stopped_ = true;
  }

  // Returns whether the thread has ended.
  bool Stop() {
    const absl::MutexLock lock(&mutex_);
    stopping_ = true;
    changed_.Signal();
    return mutex_.AwaitWithTimeout(absl::Condition(&stopped_), kLastWriteWait);
  }

  void Put(HistoryRow row) {
    const absl::MutexLock lock(&mutex_);
    const auto old = queue_.find(row.id);
    const size_t kept_bytes = queued_bytes_ - (old != queue_.end() ? QueuedBytes(*old->second) : 0);
    if (kept_bytes + QueuedBytes(row) <= limits_.queue_bytes) return Enqueue(std::move(row));
    ++state_.lost_rows;
    // One row counts all that are lost until it has been written.
    if (!queue_.contains(loss_id_)) loss_id_ = RandomId(), rows_in_loss_ = 0;
    EnqueueLoss(loss_id_, absl::StrCat("the disk did not keep up, and the history lacks ",
                                       Plural(++rows_in_loss_, "update"), " of jobs or hardware events"));
  }

  std::string Read(const RowFilter& filter, const RowVisitor& visit) {
    std::vector<SharedRow> queued;
    std::set<uint64_t> replaced;
    {
      const absl::MutexLock lock(&mutex_);
      for (const auto& [id, row] : queue_) {
        replaced.insert(id);
        if (!row->body.empty() && filter.Passes(*row)) queued.push_back(row);
      }
    }
    std::ranges::sort(queued, std::greater(), [](const SharedRow& row) { return row->wall_ns; });
    if (!std::ranges::all_of(queued, [&](const SharedRow& row) { return visit(*row); })) return "";

    const auto read = std::make_shared<PendingRead>();
    read->filter = filter;
    if (!Submit(read, [&](const HistoryRow& row) { return replaced.contains(row.id) || visit(row); })) return kStuck;
    const absl::MutexLock lock(&read->mutex);
    const bool done =
        read->mutex.AwaitWithTimeout(absl::Condition(&read->done), absl::Nanoseconds(limits_.disk_wait_ns));
    read->visit = nullptr;
    return done ? read->problem : kStuck;
  }

  std::shared_ptr<const std::vector<HistoryRow>> EarlierJobs() {
    const absl::MutexLock lock(&mutex_);
    if (!earlier_jobs_ && IsStuck()) earlier_jobs_ = std::make_shared<std::vector<HistoryRow>>();
    return earlier_jobs_;
  }

  State state() {
    const absl::MutexLock lock(&mutex_);
    State state = state_;
    state.queued_rows = queue_.size();
    if (IsStuck()) state.problem = "its disk does not answer";
    return state;
  }

 private:
  // The caller may stop waiting for it. It then clears `visit`, which refers to its stack.
  struct PendingRead {
    RowFilter filter;
    absl::Mutex mutex;
    RowVisitor visit ABSL_GUARDED_BY(mutex);
    bool done ABSL_GUARDED_BY(mutex) = false;
    std::string problem ABSL_GUARDED_BY(mutex);
  };

  static constexpr char kStuck[] = "its database did not answer in time, so older entries may be missing";

  bool IsStuck() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return busy_since_ns_ && MonotonicNs() - *busy_since_ns_ > limits_.disk_wait_ns;
  }

  int64_t WriteDueNs() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return !state_.problem.empty() ? written_ns_ + kWriteRetryNs : queue_.empty() ? expire_ns_ : 0;
  }

  bool Submit(const std::shared_ptr<PendingRead>& read, RowVisitor visit) ABSL_LOCKS_EXCLUDED(mutex_) {
    if (const absl::MutexLock lock(&read->mutex); true) read->visit = std::move(visit);
    const absl::MutexLock lock(&mutex_);
    if (IsStuck()) return false;
    reads_.push_back(read);
    changed_.Signal();
    return true;
  }

  void Enqueue(HistoryRow row) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    SharedRow& place = queue_[row.id];
    queued_bytes_ += QueuedBytes(row) - (place ? QueuedBytes(*place) : 0);
    place = std::make_shared<const HistoryRow>(std::move(row));
    changed_.Signal();
  }

  void EnqueueLoss(uint64_t id, std::string sentence) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    Enqueue({.kind = HistoryRow::kLoss, .id = id, .wall_ns = absl::GetCurrentTimeNanos(), .body = std::move(sentence)});
  }

  std::vector<SharedRow> NextTransaction() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    std::vector<SharedRow> rows;
    size_t bytes = 0;
    for (auto it = queue_.begin(); it != queue_.end() && bytes < kTransactionBytes; ++it) {
      bytes += QueuedBytes(*rows.emplace_back(it->second));
    }
    return rows;
  }

  // After any error the file is opened anew, which also recovers from its removal.
  absl::Status WithDatabase(const std::function<absl::Status(HistoryDatabase&)>& use) ABSL_LOCKS_EXCLUDED(mutex_) {
    absl::Status status = [&]() -> absl::Status {
      if (!database_) {
        NDT_ASSIGN_OR_RETURN(database_, HistoryDatabase::Open(file_));
      }
      return use(*database_);
    }();
    if (!status.ok()) database_.reset();
    if (!absl::IsDataLoss(status)) return status;
    std::error_code error;
    std::filesystem::remove(file_.string() + "-journal", error);
    std::filesystem::rename(file_, file_.string() + ".damaged", error);
    if (error) return status;
    const absl::MutexLock lock(&mutex_);
    ++state_.damaged_files;
    EnqueueLoss(damage_id_, absl::StrCat("all of the history was lost, because its database was damaged (",
                                         status.message(), "); it is kept as ", kHistoryFile, ".damaged"));
    return status;
  }

  absl::Status ReadStored(const RowFilter& filter, const RowVisitor& visit, size_t& damaged_rows) {
    return WithDatabase([&](HistoryDatabase& database) -> absl::Status {
      NDT_ASSIGN_OR_RETURN(damaged_rows, database.Read(filter, visit));
      return absl::OkStatus();
    });
  }

  void LoadEarlierJobs() ABSL_LOCKS_EXCLUDED(mutex_) {
    const auto rows = std::make_shared<std::vector<HistoryRow>>();
    size_t bytes = 0, damaged_rows = 0;
    const auto keep = [&](const HistoryRow& row) {
      bytes += QueuedBytes(rows->emplace_back(row));
      return rows->size() < kEarlierJobs && bytes < limits_.queue_bytes;
    };
    ReadStored({}, keep, damaged_rows).IgnoreError();  // The first write finds the same fault.
    const absl::MutexLock lock(&mutex_);
    earlier_jobs_ = rows;
  }

  void Write(const std::vector<SharedRow>& rows) ABSL_LOCKS_EXCLUDED(mutex_) {
    const absl::Status status = WithDatabase(
        [&](HistoryDatabase& database) { return database.Write(rows, options_, absl::GetCurrentTimeNanos()); });
    const absl::MutexLock lock(&mutex_);
    state_.problem = absl::StrCat(status.message());
    written_ns_ = MonotonicNs();
    expire_ns_ = written_ns_ + kExpireEveryNs;
    for (const SharedRow& row : status.ok() ? std::span(rows) : std::span<const SharedRow>()) {
      if (queue_.at(row->id) != row) continue;  // A newer version has come meanwhile.
      queued_bytes_ -= QueuedBytes(*row);
      queue_.erase(row->id);
    }
  }

  void Serve(PendingRead& read) ABSL_LOCKS_EXCLUDED(mutex_) {
    const auto visit = [&](const HistoryRow& row) {
      const absl::MutexLock lock(&read.mutex);
      return read.visit && read.visit(row);
    };
    size_t damaged_rows = 0;
    const absl::Status status = ReadStored(read.filter, visit, damaged_rows);
    const absl::MutexLock lock(&read.mutex);
    read.done = true;
    if (damaged_rows > 0) read.problem = "its database has " + Plural(damaged_rows, "damaged row");
    if (!status.ok()) read.problem = absl::StrCat("its database cannot be read (", status.message(), ")");
  }

  const std::filesystem::path file_;
  const HistoryOptions options_;
  const Limits limits_;
  const uint64_t damage_id_ = RandomId();
  std::optional<HistoryDatabase> database_;  // Only the thread uses it.

  absl::Mutex mutex_;
  absl::CondVar changed_;
  std::map<uint64_t, SharedRow> queue_ ABSL_GUARDED_BY(mutex_);  // Rows stay in it while they are being written.
  size_t queued_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  std::deque<std::shared_ptr<PendingRead>> reads_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<const std::vector<HistoryRow>> earlier_jobs_ ABSL_GUARDED_BY(mutex_);
  State state_ ABSL_GUARDED_BY(mutex_);
  uint64_t loss_id_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t rows_in_loss_ ABSL_GUARDED_BY(mutex_) = 0;
  std::optional<int64_t> busy_since_ns_ ABSL_GUARDED_BY(mutex_) = MonotonicNs();
  int64_t written_ns_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t expire_ns_ ABSL_GUARDED_BY(mutex_) = 0;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  bool stopped_ ABSL_GUARDED_BY(mutex_) = false;
};

HistoryStore::HistoryStore(const std::filesystem::path& file, const HistoryOptions& options, const Limits& limits)
    : worker_(std::make_shared<Worker>(file, options, limits)), thread_([worker = worker_] { worker->Run(); }) {}

HistoryStore::~HistoryStore() { worker_->Stop() ? thread_.join() : thread_.detach(); }

void HistoryStore::Put(HistoryRow row) const { worker_->Put(std::move(row)); }

std::string HistoryStore::Read(const RowFilter& filter, const RowVisitor& visit) const {
  return worker_->Read(filter, visit);
}

std::shared_ptr<const std::vector<HistoryRow>> HistoryStore::EarlierJobs() const { return worker_->EarlierJobs(); }

HistoryStore::State HistoryStore::state() const { return worker_->state(); }

}  // namespace ndtrace
