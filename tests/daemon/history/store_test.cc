#include "daemon/node/history/store.h"

#include <sqlite3.h>
#include <sys/wait.h>

#include <atomic>
#include <csignal>
#include <fstream>
#include <random>

#include "absl/time/clock.h"
#include "tests/support/test_util.h"

namespace ndtrace {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

constexpr int64_t kDay = 86'400 * kSecond;

// Stands between SQLite and the disk while it lives.
class FaultyDisk {
 public:
  static inline std::atomic<bool> frozen, full;
  static inline std::atomic<int> writes_until_death;

  FaultyDisk() {
    frozen = full = false;
    writes_until_death = 0;
    Replace(reinterpret_cast<sqlite3_syscall_ptr>(&Write));
  }
  ~FaultyDisk() { Replace(nullptr); }

 private:
  static void Replace(sqlite3_syscall_ptr function) {
    sqlite3_vfs* system = sqlite3_vfs_find(nullptr);
    ASSERT_EQ(system->xSetSystemCall(system, "pwrite64", function), SQLITE_OK);
  }

  static ssize_t Write(int fd, const void* bytes, size_t size, off_t offset) {
    while (frozen) absl::SleepFor(absl::Milliseconds(1));
    if (writes_until_death > 0 && --writes_until_death == 0) {
      std::ignore = pwrite(fd, bytes, size / 2, offset);
      raise(SIGKILL);
    }
    if (!full) return pwrite(fd, bytes, size, offset);
    errno = ENOSPC;
    return -1;
  }
};

class HistoryStoreTest : public ::testing::Test {
 protected:
  static HistoryRow JobRow(uint64_t id, int64_t uid = 7, int64_t age_ns = 0) {
    return {HistoryRow::kJob, id, uid, "job", absl::GetCurrentTimeNanos() - age_ns, std::string(2000, 'a' + id % 26)};
  }

  static void WaitUntil(const std::function<bool()>& done) {
    while (!done()) absl::SleepFor(absl::Milliseconds(1));
  }

  void Open() { store_.emplace(file_, options_, limits_); }
  void Drain() {
    WaitUntil([&] { return store_->state().queued_rows == 0; });
  }

  // Fails the test for a row that is not as it was written.
  std::vector<uint64_t> Ids(std::optional<int64_t> uid = std::nullopt) {
    std::vector<uint64_t> ids;
    problem_ = store_->Read({.uid = uid}, [&](const HistoryRow& row) {
      EXPECT_EQ(row.body, JobRow(row.id).body);
      ids.push_back(row.id);
      return true;
    });
    return ids;
  }

  std::string Losses(std::optional<int64_t> uid = std::nullopt) {
    std::string text;
    store_->Read({.kind = HistoryRow::kLoss, .uid = uid}, [&](const HistoryRow& row) {
      text += row.body;
      return true;
    });
    return text;
  }

  absl::Status WriteRows(uint64_t first, uint64_t count) {
    NDT_ASSIGN_OR_RETURN(HistoryDatabase database, HistoryDatabase::Open(file_));
    std::vector<std::shared_ptr<const HistoryRow>> rows;
    for (uint64_t id = first; id < first + count; ++id) rows.push_back(std::make_shared<HistoryRow>(JobRow(id)));
    return database.Write(rows, options_, absl::GetCurrentTimeNanos());
  }

  TempFolder folder_;
  FaultyDisk disk_;
  const std::filesystem::path file_ = folder_.path() / kHistoryFile;
  HistoryOptions options_{.max_bytes = 1 << 20, .max_age_ns = 30 * kDay};
  HistoryStore::Limits limits_{.disk_wait_ns = 600 * kSecond};
  std::optional<HistoryStore> store_;
  std::string problem_;
};

TEST_F(HistoryStoreTest, RowsAreReplacedRemovedAndAgedOutAndOutlastTheStore) {
  Open();
  for (const uint64_t id : {1, 2, 3}) store_->Put(JobRow(id, 7, kDay));
  store_->Put(JobRow(4, 7, 31 * kDay));
  Drain();
  store_->Put(JobRow(1));
  store_->Put({.id = 2});
  Drain();
  Open();
  EXPECT_THAT(Ids(), ElementsAre(1, 3));
  EXPECT_THAT(Ids(8), ElementsAre());
  EXPECT_EQ(store_->EarlierJobs()->size(), 2);
}

TEST_F(HistoryStoreTest, AUserWhoFillsTheFileLosesOnlyTheirOwnOldestJobsAndIsTold) {
  Open();
  store_->Put(JobRow(1, 8, 20 * kDay));
  for (uint64_t id = 2; id <= 1000; ++id) store_->Put(JobRow(id, 7, kDay - id * kSecond));
  Drain();
  EXPECT_LE(std::filesystem::file_size(file_), options_.max_bytes);
  EXPECT_THAT(Ids(8), ElementsAre(1));
  const std::vector<uint64_t> kept = Ids(7);
  EXPECT_GT(kept.size(), 200);
  EXPECT_EQ(kept.front(), 1000);
  EXPECT_THAT(Losses(7), HasSubstr("jobs of uid 7 were removed"));
  EXPECT_EQ(Losses(8), "");
}

TEST_F(HistoryStoreTest, AFrozenDiskDelaysNobodyAndWhatDidNotFitIsSaid) {
  ASSERT_OK(WriteRows(1, 1));
  limits_ = {.queue_bytes = 11'000, .disk_wait_ns = 50 * kMillisecond};
  Open();
  FaultyDisk::frozen = true;
  for (uint64_t id = 2; id <= 9; ++id) store_->Put(JobRow(id));
  WaitUntil([&] { return !store_->state().problem.empty(); });
  EXPECT_THAT(Ids(), ElementsAre(6, 5, 4, 3, 2));
  EXPECT_THAT(problem_, HasSubstr("did not answer"));
  EXPECT_EQ(store_->state().lost_rows, 3);
  FaultyDisk::frozen = false;
  Drain();
  limits_.disk_wait_ns = 600 * kSecond;
  Open();
  EXPECT_THAT(Ids(), ElementsAre(6, 5, 4, 3, 2, 1));
  EXPECT_THAT(Losses(), HasSubstr("lacks 3 updates"));
}

TEST_F(HistoryStoreTest, RowsWaitForRoomOnAFullDisk) {
  ASSERT_OK(WriteRows(1, 1));
  FaultyDisk::full = true;
  Open();
  store_->Put(JobRow(2));
  WaitUntil([&] { return !store_->state().problem.empty(); });
  EXPECT_THAT(store_->state().problem, HasSubstr("full"));
  EXPECT_THAT(Ids(), ElementsAre(2, 1));
  FaultyDisk::full = false;
  Drain();
  Open();
  EXPECT_THAT(Ids(), ElementsAre(2, 1));
}

TEST_F(HistoryStoreTest, ASigkillAtAnyWriteLosesOnlyThatTransaction) {
  ASSERT_OK(WriteRows(1, 10));
  for (int write = 1, status = 1; status != 0; ++write) {
    const pid_t child = fork();
    if (child == 0) {
      FaultyDisk::writes_until_death = write;
      _exit(WriteRows(11, 10).ok() ? 0 : 1);
    }
    ASSERT_EQ(waitpid(child, &status, 0), child);
    ASSERT_TRUE(status == 0 ? write > 5 : WIFSIGNALED(status));
    Open();
    ASSERT_EQ(Ids().size(), status == 0 ? 20 : 10) << write;
    ASSERT_EQ(problem_ + Losses(), "");
    store_.reset();
  }
}

TEST_F(HistoryStoreTest, DamageGivesNoWrongRowAndTheStoreGoesOn) {
  ASSERT_OK(WriteRows(1, 40));
  std::ifstream original(file_);
  const std::string whole(std::istreambuf_iterator<char>(original), {});
  std::mt19937 random(3);
  int set_aside = 0;
  for (int round = 0; round < 16; ++round) {
    SCOPED_TRACE(round);
    std::string bytes = whole;
    const size_t at = round == 0 ? 0 : random() % (bytes.size() - 4096);
    std::generate_n(bytes.begin() + at, 4096, std::ref(random));
    if (round % 4 == 3) bytes.resize(at);
    store_.reset();
    std::ofstream(file_) << bytes;
    Open();
    const size_t found = Ids().size();
    EXPECT_TRUE(found == 40 || !problem_.empty() || !Losses().empty()) << found;
    store_->Put(JobRow(100));
    Drain();
    EXPECT_THAT(Ids(), ::testing::Contains(100));
    set_aside += store_->state().damaged_files > 0;
  }
  EXPECT_GT(set_aside, 0);
}

}  // namespace
}  // namespace ndtrace
