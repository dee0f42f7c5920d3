#include "daemon/store/block_file.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/stat.h>
#include <zlib.h>
#include <zstd.h>

#include <bit>
#include <cerrno>
#include <cstring>
#include <new>

#include "absl/strings/str_cat.h"
#include "base/status.h"

namespace ndtrace {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr size_t kMaxPlainBytes = size_t{64} << 20;
constexpr int kCompressionLevel = 1;

struct FileHeader {
  char magic[8] = {'N', 'D', 'T', 'R', 'A', 'C', 'E', '\n'};
  uint32_t version = kFormatVersion;
};

struct [[gnu::packed]] BlockHeader {
  uint32_t type;
  uint32_t stored_bytes;
  uint32_t plain_bytes;
  int64_t earliest;
  int64_t latest;
  uint32_t payload_checksum;
  uint32_t header_checksum;
};

// Not a thread_local, since glibc aborts when it has no memory to register the destructor of one.
template <typename Context, Context* (*kCreate)(), size_t (*kFree)(Context*)>
Context* ContextOfThread() {
  static const pthread_key_t key = [] {
    pthread_key_t made{};
    if (pthread_key_create(&made, [](void* context) { kFree(static_cast<Context*>(context)); }) != 0)
      throw std::bad_alloc();
    return made;
  }();
  if (void* known = pthread_getspecific(key)) return static_cast<Context*>(known);
  Context* const context = kCreate();
  if (context != nullptr && pthread_setspecific(key, context) == 0) return context;
  kFree(context);
  throw std::bad_alloc();
}

uint32_t Checksum(const void* data, size_t size) { return crc32_z(0, static_cast<const Bytef*>(data), size); }

uint32_t HeaderChecksum(const BlockHeader& header) { return Checksum(&header, offsetof(BlockHeader, header_checksum)); }

bool ReadAt(const Fd& fd, void* data, size_t size, uint64_t offset) {
  return pread(fd.get(), data, size, offset) == static_cast<ssize_t>(size);
}

// Without O_NONBLOCK, a FIFO put in a capture's place would block for ever.
Fd OpenToRead(const std::filesystem::path& path, bool read_ahead = true) {
  Fd fd(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (fd.valid() && !read_ahead) posix_fadvise(fd.get(), 0, 0, POSIX_FADV_RANDOM);
  return fd;
}

}  // namespace

absl::StatusOr<BlockWriter> BlockWriter::Create(const std::filesystem::path& path) {
  Fd fd(open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (!fd.valid()) return absl::ErrnoToStatus(errno, absl::StrCat("cannot create ", path.string()));
  BlockWriter writer(path, std::move(fd));
  const FileHeader header;
  if (absl::Status status = writer.Write(std::string(reinterpret_cast<const char*>(&header), sizeof header));
      !status.ok()) {
    unlink(path.c_str());
    return status;
  }
  return writer;
}

absl::Status BlockWriter::Append(pb::BlockType type, const google::protobuf::MessageLite& message, TimeRange times) {
  ZSTD_CCtx* const context = ContextOfThread<ZSTD_CCtx, ZSTD_createCCtx, ZSTD_freeCCtx>();
  const std::string plain = message.SerializeAsString();
  if (plain.size() > kMaxPlainBytes) return absl::InvalidArgumentError("a block is larger than 64 MiB");
  std::string data(sizeof(BlockHeader) + ZSTD_compressBound(plain.size()), '\0');
  char* payload = data.data() + sizeof(BlockHeader);
  const size_t size = ZSTD_compressCCtx(context, payload, data.size() - sizeof(BlockHeader), plain.data(), plain.size(),
                                        kCompressionLevel);
  if (ZSTD_isError(size)) return absl::InternalError(ZSTD_getErrorName(size));
  BlockHeader header{static_cast<uint32_t>(type),
                     static_cast<uint32_t>(size),
                     static_cast<uint32_t>(plain.size()),
                     times.earliest,
                     times.latest,
                     Checksum(payload, size),
                     0};
  header.header_checksum = HeaderChecksum(header);
  std::memcpy(data.data(), &header, sizeof header);
  data.resize(sizeof header + size);
  return Write(data);
}

absl::Status BlockWriter::Copy(const BlockReader& from, const Block& block) {
  std::string data(sizeof(BlockHeader) + block.stored_bytes, '\0');
  if (ReadAt(OpenToRead(from.path()), data.data(), data.size(), block.offset - sizeof(BlockHeader))) return Write(data);
  return absl::DataLossError(absl::StrCat("cannot read ", from.path().string()));
}

absl::Status BlockWriter::Write(const std::string& data) {
  for (size_t done = 0; done < data.size();) {
    const ssize_t written = pwrite(fd_.get(), data.data() + done, data.size() - done, bytes_ + done);
    if (written < 0 && errno == EINTR) continue;
    if (written < 0) {
      absl::Status status = absl::ErrnoToStatus(errno, absl::StrCat("cannot write ", path_.string()));
      if (ftruncate(fd_.get(), bytes_) != 0) fd_ = Fd();  // Nothing may follow half a block.
      return status;
    }
    done += written;
  }
  bytes_ += data.size();
  return absl::OkStatus();
}

absl::Status ReplaceBlockFile(const std::filesystem::path& path,
                              const std::function<absl::Status(BlockWriter&)>& write) {
  const std::string temporary = absl::StrCat(path.string(), ".", gettid(), ".tmp");
  unlink(temporary.c_str());
  NDT_ASSIGN_OR_RETURN(BlockWriter writer, BlockWriter::Create(temporary));
  absl::Status status = write(writer);
  if (status.ok() && rename(temporary.c_str(), path.c_str()) != 0) {
    status = absl::ErrnoToStatus(errno, absl::StrCat("cannot replace ", path.string()));
  }
  if (!status.ok()) unlink(temporary.c_str());
  return status;
}

absl::StatusOr<BlockReader> BlockReader::Open(const std::filesystem::path& path, bool read_ahead) {
  const Fd fd = OpenToRead(path, read_ahead);
  struct stat file {};
  if (!fd.valid() || fstat(fd.get(), &file) != 0) {
    return absl::ErrnoToStatus(errno, absl::StrCat("cannot read ", path.string()));
  }
  BlockReader reader;
  reader.path_ = path;
  reader.read_ahead_ = read_ahead;
  const auto end_at = [&](uint64_t offset, const char* what) {
    reader.damage_ = absl::StrCat(path.string(), " is ", what, " at byte ", offset, "; what precedes it was read");
    return std::move(reader);
  };

  FileHeader found;
  if (!ReadAt(fd, &found, sizeof found, 0)) return end_at(0, "cut off");
  if (std::memcmp(found.magic, FileHeader().magic, sizeof found.magic) != 0) return end_at(0, "damaged");
  if (found.version > kFormatVersion) {
    return absl::UnimplementedError(absl::StrCat(path.string(), " has format version ", found.version,
                                                 ", and this ndtrace reads up to version ", kFormatVersion,
                                                 "; use a newer ndtrace"));
  }
  const uint64_t size = file.st_size;
  for (uint64_t offset = sizeof found; offset < size;) {
    BlockHeader header{};
    if (!ReadAt(fd, &header, sizeof header, offset)) return end_at(offset, "cut off");
    if (header.header_checksum != HeaderChecksum(header) || header.plain_bytes > kMaxPlainBytes) {
      return end_at(offset, "damaged");
    }
    const uint64_t payload = offset + sizeof header;
    if (payload + header.stored_bytes > size) return end_at(offset, "cut off");
    reader.blocks_.push_back({header.type,
                              header.stored_bytes,
                              header.plain_bytes,
                              header.payload_checksum,
                              {header.earliest, header.latest},
                              payload});
    offset = payload + header.stored_bytes;
  }
  return reader;
}

absl::Status BlockReader::Damaged(const Block& block) const {
  return absl::DataLossError(absl::StrCat(path_.string(), " has a damaged block at byte ", block.offset));
}

absl::Status BlockReader::Read(const Block& block, google::protobuf::MessageLite& message) const {
  NDT_ASSIGN_OR_RETURN(const std::string plain, ReadSerialized(block));
  return message.ParseFromString(plain) ? absl::OkStatus() : Damaged(block);
}

absl::StatusOr<std::string> BlockReader::ReadSerialized(const Block& block) const {
  ZSTD_DCtx* const context = ContextOfThread<ZSTD_DCtx, ZSTD_createDCtx, ZSTD_freeDCtx>();
  const Fd fd = OpenToRead(path_, read_ahead_);
  if (!fd.valid()) return absl::ErrnoToStatus(errno, absl::StrCat("cannot read ", path_.string()));
  std::string stored(block.stored_bytes, '\0');
  std::string plain(block.plain_bytes, '\0');
  if (!ReadAt(fd, stored.data(), stored.size(), block.offset) ||
      Checksum(stored.data(), stored.size()) != block.checksum ||
      ZSTD_decompressDCtx(context, plain.data(), plain.size(), stored.data(), stored.size()) != plain.size()) {
    return Damaged(block);
  }
  return plain;
}

}  // namespace ndtrace
