#pragma once

// The payloads of NCCL's NVTX ranges. Their fields are in NCCL's src/include/nvtx_payload_schemas.h. Versions
// before 2.26 do not name the communicator.

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

#include "absl/container/flat_hash_map.h"
#include "daemon/import/json/json.h"
#include "daemon/import/nsys/database.h"

namespace ndtrace::nsys {

struct NcclPayload {
  enum Field : uint8_t { kCommunicator, kParent, kBytes, kPeer, kRoot, kRanks, kRank, kDevice, kFields };

  std::array<std::optional<uint64_t>, kFields> values;

  uint64_t operator[](Field field) const { return values[field].value_or(0); }
};

class NcclPayloadReader {
 public:
  absl::Status ReadSchemas(NsysDatabase& database);

  // As `nsys export --include-blobs` and `--include-json` write them. What is malformed has no values.
  NcclPayload FromBlob(std::string_view blob) const;
  NcclPayload FromJson(std::string_view json);

 private:
  // By domain and schema: the offset of each field.
  absl::flat_hash_map<std::pair<uint64_t, uint64_t>, NcclPayload> offsets_;
  JsonObject json_;
};

}  // namespace ndtrace::nsys
