#include "daemon/import/files/archive.h"

#include <archive.h>
#include <archive_entry.h>
#include <fcntl.h>

#include <cerrno>
#include <clocale>
#include <memory>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "base/fd.h"
#include "base/limits.h"
#include "base/status.h"

// libarchive's tables of functions for encrypted zip files. They are only called with a passphrase, which is never
// given, and defining them here keeps it from needing Nettle.
extern "C" {
[[gnu::visibility("hidden")]] const void* __archive_cryptor[16] = {};
[[gnu::visibility("hidden")]] const void* __archive_hmac[16] = {};
}

namespace ndtrace {
namespace {

constexpr size_t kMaxArchiveEntries = 1'000'000;

using ArchiveReader = std::unique_ptr<archive, decltype(&archive_read_free)>;

// Null unless it begins as an archive does.
ArchiveReader OpenArchive(const std::filesystem::path& path) {
  constexpr size_t kArchiveBlockBytes = 64 << 10;
  ArchiveReader reader(archive_read_new(), archive_read_free);
  for (const auto support :
       {archive_read_support_format_tar, archive_read_support_format_zip, archive_read_support_filter_gzip,
        archive_read_support_filter_bzip2, archive_read_support_filter_xz, archive_read_support_filter_zstd}) {
    support(reader.get());
  }
  if (archive_read_open_filename(reader.get(), path.c_str(), kArchiveBlockBytes) != ARCHIVE_OK) reader.reset();
  return reader;
}

absl::Status DamagedArchive(archive* reader) {
  const char* reason = archive_error_string(reader);
  return absl::DataLossError(absl::StrCat("is an archive that is cut off, damaged or encrypted (",
                                          reason != nullptr ? reason : "no reason given", "); copy it again"));
}

// Without the parts that would lead out of the folder.
std::filesystem::path PlaceOfEntry(archive_entry* entry, size_t number) {
  const char* name = archive_entry_pathname(entry);
  std::filesystem::path place;
  for (const std::filesystem::path& part : std::filesystem::path(name != nullptr ? name : "").relative_path()) {
    if (!part.empty() && part != "." && part != "..") place /= part;
  }
  return place.empty() ? std::filesystem::path(absl::StrCat("unnamed-", number)) : place;
}

absl::Status UnpackEntry(archive* reader, const std::filesystem::path& path, uint64_t& total_bytes) {
  std::error_code error;
  std::filesystem::create_directories(path.parent_path(), error);
  const Fd file(open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600));
  const auto unwritable = [&] {
    return absl::UnavailableError(absl::StrCat("cannot be unpacked, at ", path.filename().string(), ": ",
                                               std::generic_category().message(errno)));
  };
  if (!file.valid()) return unwritable();
  std::string buffer(256 << 10, '\0');
  for (ssize_t count = 0; (count = archive_read_data(reader, buffer.data(), buffer.size())) != 0;) {
    if (count < 0) return DamagedArchive(reader);
    if ((total_bytes += count) > kMaxImportBytes) return absl::OkStatus();
    errno = ENOSPC;  // What a short write means.
    if (write(file.get(), buffer.data(), count) != count) return unwritable();
  }
  return absl::OkStatus();
}

}  // namespace

bool IsArchive(const std::filesystem::path& path) {
  std::error_code error;
  const ArchiveReader reader =
      std::filesystem::is_regular_file(path, error) ? OpenArchive(path) : ArchiveReader(nullptr, nullptr);
  // A file of zeros counts as a tar file without entries.
  archive_entry* entry = nullptr;
  return reader && archive_read_next_header(reader.get(), &entry) != ARCHIVE_EOF;
}

absl::Status UnpackArchive(const std::filesystem::path& path, const std::filesystem::path& folder) {
  // libarchive gives names in the thread's locale.
  const locale_t utf8 = newlocale(LC_CTYPE_MASK, "C.UTF-8", nullptr), before = uselocale(utf8);
  const absl::Cleanup restore = [&] {
    uselocale(before);
    if (utf8 != nullptr) freelocale(utf8);
  };
  const ArchiveReader reader = OpenArchive(path);
  if (!reader) return absl::DataLossError("is no archive");
  uint64_t total_bytes = 0;
  for (size_t entries = 0;; ++entries) {
    archive_entry* entry = nullptr;
    const int result = archive_read_next_header(reader.get(), &entry);
    if (result == ARCHIVE_EOF) return absl::OkStatus();
    if (result != ARCHIVE_OK && result != ARCHIVE_WARN) return DamagedArchive(reader.get());
    if (entries == kMaxArchiveEntries) return absl::ResourceExhaustedError("has over a million entries");
    // The size that an entry states may be missing or untrue.
    const bool fits = static_cast<uint64_t>(archive_entry_size(entry)) <= kMaxImportBytes - total_bytes;
    if (fits && archive_entry_filetype(entry) == AE_IFREG && archive_entry_hardlink(entry) == nullptr)
      NDT_RETURN_IF_ERROR(UnpackEntry(reader.get(), folder / PlaceOfEntry(entry, entries), total_bytes));
    if (!fits || total_bytes > kMaxImportBytes) {
      return absl::ResourceExhaustedError(
          absl::StrCat("is past the limit of ", kMaxImportBytes >> 30, " GiB unpacked; unpack it yourself"));
    }
  }
}

}  // namespace ndtrace
