#pragma once

// Files of checksummed, compressed messages. capture.proto gives the byte layout.

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/fd.h"
#include "proto/capture.pb.h"
#include "proto/records.h"

namespace ndtrace {

inline constexpr uint32_t kFormatVersion = 1;

struct Block;
class BlockReader;

class BlockWriter {
 public:
  // Fails if the file exists.
  static absl::StatusOr<BlockWriter> Create(const std::filesystem::path& path);

  // Writes the block at once, so that it survives the writer's death. After a failure the file is as it was.
  absl::Status Append(pb::BlockType type, const google::protobuf::MessageLite& message, TimeRange times = {});
  // Appends another file's block as it is stored, damaged or not.
  absl::Status Copy(const BlockReader& from, const Block& block);

  uint64_t bytes() const { return bytes_; }

 private:
  BlockWriter(std::filesystem::path path, Fd fd) : path_(std::move(path)), fd_(std::move(fd)) {}
  absl::Status Write(const std::string& data);

  std::filesystem::path path_;
  Fd fd_;
  uint64_t bytes_ = 0;
};

// Has `write` fill a temporary file, which then replaces `path`: readers see the old file or the whole new one.
absl::Status ReplaceBlockFile(const std::filesystem::path& path,
                              const std::function<absl::Status(BlockWriter&)>& write);

struct Block {
  uint32_t type = 0;
  uint32_t stored_bytes = 0;
  uint32_t plain_bytes = 0;
  uint32_t checksum = 0;
  TimeRange times;
  uint64_t offset = 0;  // Of the payload.
};

// Lists a file's blocks when opened, and holds no descriptor between reads: a capture may have many thousand files.
class BlockReader {
 public:
  // Fails with Unimplemented for a newer format. A file that is cut or damaged opens up to that point.
  // Without `read_ahead`, the disk is asked only for the blocks that are read.
  static absl::StatusOr<BlockReader> Open(const std::filesystem::path& path, bool read_ahead = true);

  // Fails with DataLoss if the payload is damaged.
  absl::Status Read(const Block& block, google::protobuf::MessageLite& message) const;
  absl::StatusOr<std::string> ReadSerialized(const Block& block) const;

  const std::filesystem::path& path() const { return path_; }
  const std::vector<Block>& blocks() const { return blocks_; }
  // Empty unless bytes follow the last whole block.
  const std::string& damage() const { return damage_; }

 private:
  absl::Status Damaged(const Block& block) const;

  std::filesystem::path path_;
  std::vector<Block> blocks_;
  std::string damage_;
  bool read_ahead_ = true;
};

}  // namespace ndtrace
