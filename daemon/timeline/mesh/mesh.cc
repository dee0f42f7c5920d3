#include "daemon/timeline/mesh/mesh.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/limits.h"
#include "base/status.h"
#include "base/text.h"

namespace ndtrace {
namespace {

constexpr std::array<std::string_view, kAxisCount + 1> kAxisNames = {"pp", "dp", "cp", "tp", "ep", "other"};

std::string Trimmed(absl::string_view text) { return absl::AsciiStrToLower(absl::StripAsciiWhitespace(text)); }

std::vector<std::string> Terms(std::string_view text) { return absl::StrSplit(std::string(text), ','); }

absl::StatusOr<Axis> AxisOfTerm(const std::string& term) {
  const std::string name = Trimmed(term.substr(0, term.find('=')));
  if (const std::optional<Axis> axis = ParseAxis(name)) return *axis;
  return absl::InvalidArgumentError(absl::StrCat("'", name, "' is no axis; choose among pp, dp, cp, tp and ep"));
}

}  // namespace

std::string_view AxisName(Axis axis) { return kAxisNames[axis]; }

std::optional<Axis> ParseAxis(std::string_view name) {
  const auto axis = static_cast<Axis>(std::ranges::find(kAxisNames, name) - kAxisNames.begin());
  return axis < kAxisCount ? std::optional(axis) : std::nullopt;
}

int Mesh::Coordinate(GlobalRank rank, Axis axis) const {
  if (!known(axis)) return -1;
  if (axis != kDp) {
    const int place = rank / axes[axis].stride % size(axis);
    return axis == kPp && stages_descend ? size(kPp) - 1 - place : place;
  }
  std::array others = {axes[kPp], axes[kCp], axes[kTp]};
  std::ranges::sort(others, std::greater(), &Extent::stride);
  int rest = rank;
  for (const Extent& other : others) rest = rest / (other.stride * other.size) * other.stride + rest % other.stride;
  return rest;
}

std::string Mesh::ToString() const {
  std::vector<Axis> order = {kPp, kDp, kCp, kTp};
  // Axes of size 1 have no stride, and keep their usual place.
  std::vector<Axis> strided = order;
  const auto is_strided = [&](Axis axis) { return known(axis) && size(axis) > 1; };
  std::erase_if(strided, std::not_fn(is_strided));
  std::ranges::sort(strided, {}, [&](Axis axis) { return axes[axis].stride; });
  order.push_back(kEp);
  std::vector<std::string> terms;
  for (Axis axis : order) {
    if (axis != kEp && is_strided(axis)) {
      axis = strided.back();
      strided.pop_back();
    }
    if (!shown(axis)) continue;
    terms.push_back(std::string(AxisName(axis)) + "=" + (known(axis) ? std::to_string(size(axis)) : "?"));
  }
  return absl::StrJoin(terms, ",");
}

std::string Mesh::Describe(GlobalRank rank) const {
  std::vector<std::string> terms;
  for (const Axis axis : {kPp, kDp, kCp, kTp, kEp}) {
    if (!known(axis) || size(axis) == 1) continue;
    terms.push_back(std::string(AxisName(axis)) + "=" + std::to_string(Coordinate(rank, axis)));
  }
  return absl::StrJoin(terms, " ");
}

absl::StatusOr<Mesh> ParseMesh(std::string_view text) {
  Mesh mesh{.source = "declared"};
  std::array<bool, kAxisCount> given{};
  std::vector<std::string> terms = Terms(text);
  std::ranges::reverse(terms);
  for (const std::string& term : terms) {
    const size_t equals = term.find('=');
    int size = 0;
    if (equals == std::string::npos || !absl::SimpleAtoi(term.substr(equals + 1), &size) || size < 1) {
      return absl::InvalidArgumentError(
          absl::StrCat("'", term, "' gives no axis a size; write the mesh as pp=2,dp=4,tp=8, slowest-varying first"));
    }
    NDT_ASSIGN_OR_RETURN(const Axis axis, AxisOfTerm(term));
    if (std::exchange(given[axis], true)) {
      return absl::InvalidArgumentError(absl::StrCat("the mesh names ", std::string(AxisName(axis)), " twice"));
    }
    if (int64_t{mesh.world_size} * size > kMaxRanks) {
      return absl::InvalidArgumentError(absl::StrCat("the mesh has more than ", kMaxRanks, " ranks"));
    }
    mesh.axes[axis] = {size, size > 1 ? mesh.world_size : 1};
    if (axis != kEp) mesh.world_size *= size;
  }
  if (mesh.world_size % (int64_t{mesh.size(kEp)} * mesh.axes[kEp].stride) != 0) {
    return absl::InvalidArgumentError(
        "the expert groups do not fit: ep is laid over the axes written before it, as in dp=8,ep=4,tp=2");
  }
  return mesh;
}

absl::StatusOr<std::vector<GlobalRank>> SelectRanks(std::string_view text, const Mesh& mesh) {
  // A number after a coordinate continues its list, as in "pp=0,3". Plain ranks are filed under kNoAxis.
  std::array<std::vector<std::string>, kAxisCount + 1> lists;
  Axis axis = kNoAxis;
  for (const std::string& term : text == "all" ? std::vector<std::string>() : Terms(text)) {
    const size_t equals = term.find('=');
    if (equals != std::string::npos) {
      NDT_ASSIGN_OR_RETURN(axis, AxisOfTerm(term));
    }
    lists[axis].push_back(term.substr(equals + 1));
  }
  std::vector<GlobalRank> ranks(mesh.world_size);
  for (int rank = 0; rank < mesh.world_size; ++rank) ranks[rank] = GlobalRank{rank};
  for (const Axis each : {kPp, kDp, kCp, kTp, kEp, kNoAxis}) {
    if (lists[each].empty()) continue;
    const std::string name = each == kNoAxis ? "rank" : std::string(AxisName(each));
    if (each != kNoAxis && !mesh.known(each)) {
      return absl::InvalidArgumentError(absl::StrCat("the ", name, " axis is unknown; give --mesh, or plain ranks"));
    }
    NDT_ASSIGN_OR_RETURN(const std::vector<int> wanted, ParseNumberList(absl::StrJoin(lists[each], ","), kMaxRanks));
    const int size = each == kNoAxis ? mesh.world_size : mesh.size(each);
    if (!wanted.empty() && wanted.back() >= size) {
      return absl::InvalidArgumentError(
          absl::StrCat("there is no ", name, " ", wanted.back(), "; this job's highest is ", size - 1));
    }
    std::erase_if(ranks, [&](GlobalRank rank) {
      return !std::ranges::binary_search(wanted, each == kNoAxis ? rank : mesh.Coordinate(rank, each));
    });
  }
  if (ranks.empty()) return absl::InvalidArgumentError("no rank meets all of '" + std::string(text) + "'");
  return ranks;
}

}  // namespace ndtrace
