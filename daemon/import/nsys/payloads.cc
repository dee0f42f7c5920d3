#include "daemon/import/nsys/payloads.h"

#include <charconv>
#include <cstring>

namespace ndtrace::nsys {
namespace {

struct PayloadField {
  std::string_view name;
  size_t bytes;
};

constexpr PayloadField kPayloadFields[NcclPayload::kFields] = {{"NCCL communicator ID", 8},
                                                               {"Parent NCCL communicator ID", 8},
                                                               {"Message size [bytes]", 8},
                                                               {"Peer rank", 4},
                                                               {"Root", 4},
                                                               {"No. of ranks", 4},
                                                               {"Rank", 4},
                                                               {"CUDA device", 4}};
constexpr size_t kMaxSchemas = 4096;

std::optional<uint64_t> LittleEndianAt(std::string_view bytes, uint64_t offset, size_t size = 8) {
  if (offset > bytes.size() || bytes.size() - offset < size) return std::nullopt;
  uint64_t value = 0;
  std::memcpy(&value, bytes.data() + offset, size);
  return value;
}

}  // namespace

absl::Status NcclPayloadReader::ReadSchemas(NsysDatabase& database) {
  return database.Scan(
      "NVTX_PAYLOAD_SCHEMA_ENTRIES", {"domainId", "schemaId", "name", "offset?"}, [&](const auto& row) {
        for (size_t field = 0; field < NcclPayload::kFields && offsets_.size() < kMaxSchemas; ++field) {
          // The first field's offset is null.
          if (row.Bytes(2) == kPayloadFields[field].name)
            offsets_[{row.Integer(0), row.Integer(1)}].values[field] = row.Integer(3);
        }
        return absl::OkStatus();
      });
}

// A blob begins with four 64-bit numbers: the domain, the schema, the payload's size, and its offset in the blob.
NcclPayload NcclPayloadReader::FromBlob(std::string_view blob) const {
  NcclPayload payload;
  const auto header = [&](int index) { return LittleEndianAt(blob, 8 * index).value_or(UINT64_MAX); };
  const auto offsets = offsets_.find(std::pair(header(0), header(1)));
  if (offsets == offsets_.end() || header(3) > blob.size()) return payload;
  const std::string_view bytes = blob.substr(header(3), header(2));
  for (size_t field = 0; field < NcclPayload::kFields; ++field) {
    if (const std::optional<uint64_t> offset = offsets->second.values[field]) {
      payload.values[field] = LittleEndianAt(bytes, *offset, kPayloadFields[field].bytes);
    }
  }
  return payload;
}

NcclPayload NcclPayloadReader::FromJson(std::string_view json) {
  NcclPayload payload;
  if (!json_.Parse(json)) return payload;
  for (size_t field = 0; field < NcclPayload::kFields; ++field) {
    const std::string_view text = json_[kPayloadFields[field].name].text;
    uint64_t value = 0;
    if (std::from_chars(text.data(), text.data() + text.size(), value).ec == std::errc()) payload.values[field] = value;
  }
  return payload;
}

}  // namespace ndtrace::nsys
