#include "daemon/store/block_file.h"

#include <fstream>
#include <random>

#include "daemon/store/capture.h"
#include "tests/support/test_util.h"

namespace ndtrace {
namespace {

using ::testing::HasSubstr;

class BlockFileTest : public ::testing::Test {
 protected:
  void SetUp() override {
    std::mt19937 random(4);
    ASSERT_OK_AND_ASSIGN(BlockWriter writer, BlockWriter::Create(path_));
    header_bytes_ = writer.bytes();
    for (int block = 0; block < 4; ++block) {
      pb::Launches launches;
      for (int i = random() % 20; i >= 0; --i) launches.add_time_ns(random());
      ASSERT_OK(writer.Append(pb::BLOCK_LAUNCHES, launches));
      messages_.push_back(launches.SerializeAsString());
      ends_.push_back(writer.bytes());
    }
    std::ifstream file(path_);
    bytes_.assign(std::istreambuf_iterator<char>(file), {});
  }

  absl::StatusOr<BlockReader> OpenWith(const std::string& bytes) {
    std::ofstream(path_) << bytes;
    return BlockReader::Open(path_);
  }

  // The blocks before the first that fails, each of which must be as it was written.
  size_t IntactBlocks(const BlockReader& reader) {
    size_t count = 0;
    for (pb::Launches launches; count < reader.blocks().size() && reader.Read(reader.blocks()[count], launches).ok();) {
      EXPECT_EQ(launches.SerializeAsString(), messages_[count++]);
    }
    return count;
  }

  size_t BlocksWithin(size_t size) { return std::upper_bound(ends_.begin(), ends_.end(), size) - ends_.begin(); }

  TempFolder folder_;
  std::filesystem::path path_ = folder_.path() / "file";
  size_t header_bytes_ = 0;
  std::vector<std::string> messages_;
  std::vector<size_t> ends_;
  std::string bytes_;
};

TEST_F(BlockFileTest, CutAtAnyByteItOpensUpToTheLastWholeBlock) {
  for (size_t size = 0; size <= bytes_.size(); ++size) {
    ASSERT_OK_AND_ASSIGN(const BlockReader reader, OpenWith(bytes_.substr(0, size)));
    ASSERT_EQ(IntactBlocks(reader), BlocksWithin(size)) << size;
    ASSERT_EQ(reader.damage().empty(), size == header_bytes_ || std::count(ends_.begin(), ends_.end(), size) == 1);
  }
}

TEST_F(BlockFileTest, DamageToAnyByteOfABlockIsNoticedThere) {
  std::mt19937 random(5);
  for (size_t at = header_bytes_; at < bytes_.size(); ++at) {
    std::string damaged = bytes_;
    damaged[at] ^= 1 << random() % 8;
    ASSERT_OK_AND_ASSIGN(const BlockReader reader, OpenWith(damaged));
    ASSERT_EQ(IntactBlocks(reader), BlocksWithin(at)) << at;
    ASSERT_TRUE(reader.blocks().size() == messages_.size() || !reader.damage().empty());
  }
}

TEST_F(BlockFileTest, ANewerVersionIsRefusedByName) {
  ++bytes_[8];
  const absl::Status status = OpenWith(bytes_).status();
  EXPECT_TRUE(absl::IsUnimplemented(status));
  EXPECT_THAT(std::string(status.message()), HasSubstr(absl::StrCat("version ", kFormatVersion + 1)));
}

TEST_F(BlockFileTest, AnExistingFileSurvivesCreationAndAFailedReplacement) {
  EXPECT_FALSE(BlockWriter::Create(path_).ok());
  EXPECT_FALSE(ReplaceBlockFile(path_, [](BlockWriter&) { return absl::InternalError("planted"); }).ok());
  ASSERT_OK_AND_ASSIGN(const BlockReader reader, BlockReader::Open(path_));
  EXPECT_EQ(IntactBlocks(reader), messages_.size());
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder_.path()), {}), 1);
}

TEST(OpenCapture, APartWithADamagedManifestOpensWithAWarning) {
  const TempFolder folder;
  EXPECT_TRUE(absl::IsNotFound(OpenCapture(folder.path()).status()));
  const std::filesystem::path part = folder.path() / PartName(7);
  std::filesystem::create_directory(part);
  ASSERT_OK(WriteManifest(part, {}));
  std::filesystem::resize_file(part / "manifest", 20);
  ASSERT_OK_AND_ASSIGN(const Capture capture, OpenCapture(folder.path()));
  EXPECT_EQ(capture.parts.size(), 1);
  EXPECT_EQ(capture.warnings.size(), 1);
}

}  // namespace
}  // namespace ndtrace
