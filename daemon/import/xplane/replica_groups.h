#pragma once

// The groups of devices that run one collective instruction, in each of the forms of xla/xla_data.proto.

#include <compare>
#include <cstdint>
#include <vector>

#include "daemon/import/xplane/proto_file.h"

namespace ndtrace::xplane {

struct ReplicaGroups {
  // The ids, or else 0, 1, 2 and so on, are reshaped to `dimensions` and transposed by `order`, once for each entry.
  // Each `group_size` of the result then are a group.
  struct Transposition {
    std::vector<int64_t> dimensions;
    std::vector<int64_t> order;

    auto operator<=>(const Transposition&) const = default;
  };
  std::vector<int64_t> ids;
  std::vector<Transposition> transpositions;
  int64_t group_size = 0;  // 0 for one group of all devices, and -1 if the groups are not understood.

  auto operator<=>(const ReplicaGroups&) const = default;

  // Takes a field of an HloInstructionProto, if it describes groups.
  void AddField(ProtoFile& file, const ProtoField& field);
  // All groups, one after the other. Empty if they are malformed.
  std::vector<int64_t> Expand() const;
  size_t bytes() const;
};

}  // namespace ndtrace::xplane
