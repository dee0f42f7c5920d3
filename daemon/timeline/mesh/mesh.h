#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "base/ranks.h"

namespace ndtrace {

// Expert groups are laid over the data (and sometimes tensor) ranks; the other axes multiply to the job's size.
enum Axis : uint8_t { kPp, kDp, kCp, kTp, kEp, kAxisCount, kNoAxis = kAxisCount };

// "other" for kNoAxis.
std::string_view AxisName(Axis axis);
std::optional<Axis> ParseAxis(std::string_view name);

// How global ranks map to coordinates. Along each axis but dp, the coordinate is rank / stride % size. The data
// coordinate counts what is left, since it may have two levels with other axes between them.
struct Mesh {
  struct Extent {
    int size = 1;
    int stride = 1;
    bool known = true;
  };

  int world_size = 1;
  std::array<Extent, kAxisCount> axes;
  bool stages_descend = false;  // The first stage has the highest ranks.
  std::string source;           // "declared", "inferred" or "unknown".
  std::vector<std::string> evidence;

  int size(Axis axis) const { return axes[axis].size; }
  bool known(Axis axis) const { return axes[axis].known; }
  // Whether users should see the axis: pp, dp and tp always, the others where the job has or may have them.
  bool shown(Axis axis) const { return (axis != kCp && axis != kEp) || size(axis) > 1 || !known(axis); }
  // -1 on an unknown axis.
  int Coordinate(GlobalRank rank, Axis axis) const;

  // "pp=2,dp=2,tp=2", slowest-varying first; an unknown size is "?".
  std::string ToString() const;
  // "pp=1 dp=0 tp=1", for the axes that are known and longer than 1.
  std::string Describe(GlobalRank rank) const;
};

// Reads "pp=2,dp=4,tp=8", slowest-varying first.
absl::StatusOr<Mesh> ParseMesh(std::string_view text);

// Reads ranks and coordinates, such as "0-7,12", "dp=0", "pp=0-1,tp=0" or "all". A rank must meet every condition.
absl::StatusOr<std::vector<GlobalRank>> SelectRanks(std::string_view text, const Mesh& mesh);

}  // namespace ndtrace
