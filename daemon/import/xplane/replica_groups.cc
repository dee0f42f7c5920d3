#include "daemon/import/xplane/replica_groups.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

#include "base/limits.h"

namespace ndtrace::xplane {
namespace {

constexpr size_t kMaxDimensions = 32;

// 0 unless it is the number of devices that a job can have.
int64_t ElementCount(const std::vector<int64_t>& dimensions) {
  int64_t count = 1;
  for (const int64_t size : dimensions) {
    if (size <= 0 || size > kMaxRanks / count) return 0;
    count *= size;
  }
  return dimensions.size() <= kMaxDimensions ? count : 0;
}

std::vector<int64_t> Transposed(std::vector<int64_t> ids, const ReplicaGroups::Transposition& how) {
  const auto& [dimensions, order] = how;
  const int64_t count = ElementCount(dimensions);
  std::vector<int64_t> axes(dimensions.size());
  std::iota(axes.begin(), axes.end(), 0);
  if (count == 0 || !std::ranges::is_permutation(axes, order)) return {};
  if (ids.empty()) {
    ids.resize(count);
    std::iota(ids.begin(), ids.end(), 0);
  }
  if (std::ssize(ids) != count) return {};
  std::vector<int64_t> offsets = {0};
  for (const int64_t axis : order) {
    if (dimensions[axis] == 1) continue;
    const int64_t stride = ElementCount({dimensions.begin() + axis + 1, dimensions.end()});
    std::vector<int64_t> finer;
    for (const int64_t offset : offsets) {
      for (int64_t i = 0; i < dimensions[axis]; ++i) finer.push_back(offset + i * stride);
    }
    offsets = std::move(finer);
  }
  for (int64_t& offset : offsets) offset = ids[offset];
  return offsets;
}

ReplicaGroups::Transposition ReadTransposition(ProtoFile& file, ProtoBytes message, uint64_t dimensions_field) {
  ReplicaGroups::Transposition how;
  ForEachProtoField(file, message, [&](const ProtoField& field) {
    if (field.number == dimensions_field) file.AppendNumbers(field, how.dimensions);
    if (field.number == dimensions_field + 1) file.AppendNumbers(field, how.order);
  });
  return how;
}

// A ReplicaGroup.
void AddListedGroup(ProtoFile& file, ProtoBytes message, ReplicaGroups& groups) {
  const size_t before = groups.ids.size();
  ForEachProtoField(file, message, [&](const ProtoField& field) {
    if (field.number == 1) file.AppendNumbers(field, groups.ids);
  });
  const int64_t size = groups.ids.size() - before;
  groups.group_size = before == 0 || groups.group_size == size ? size : -1;
}

// An IotaReplicaGroupListProto.
void SetIotaGroups(ProtoFile& file, ProtoBytes message, ReplicaGroups& groups) {
  groups = {.transpositions = {ReadTransposition(file, message, 3)},
            .group_size = static_cast<int64_t>(file.Find(message, 2).value)};
}

// A MeshAxesReplicaGroupListProto. A group runs along some axes of a mesh, or along factors of them.
void SetMeshGroups(ProtoFile& file, ProtoBytes message, ReplicaGroups& groups) {
  groups = {.group_size = -1};
  std::vector<int64_t> axes;
  ForEachProtoField(file, file.Find(message, 1).bytes, [&](const ProtoField& field) {
    if (field.number == 1 && axes.size() <= kMaxDimensions) axes.push_back(file.Find(field.bytes, 2).value);
    if (field.number == 2) file.AppendNumbers(field, groups.ids);
    if (field.number == 3) groups.transpositions = {ReadTransposition(file, field.bytes, 1)};
  });
  if (!groups.ids.empty()) groups.transpositions.clear();
  const int64_t count = ElementCount(axes);
  if (count == 0) return;

  // Each factor is known by the product of all that vary more slowly, without and with itself.
  std::vector<std::pair<int64_t, int64_t>> factors;
  std::set<int64_t> cuts = {1, count};
  bool valid = true;
  ForEachProtoField(file, message, [&](const ProtoField& field) {
    if (field.number != 2 || !valid) return;
    const uint64_t axis = file.Find(field.bytes, 1).value;
    const ProtoField part = file.Find(field.bytes, 2);
    valid = axis < axes.size() && factors.size() < kMaxDimensions;
    if (!valid) return;
    const int64_t before = part.delimited ? file.Find(part.bytes, 1).value : 1;
    const int64_t size = part.delimited ? file.Find(part.bytes, 2).value : axes[axis];
    const int64_t through = ElementCount({before, size});
    valid = through != 0 && axes[axis] % through == 0;
    if (!valid || size == 1) return;
    const int64_t outer = ElementCount({axes.begin(), axes.begin() + axis});
    factors.emplace_back(outer * before, outer * through);
    cuts.insert({outer * before, outer * through});
  });
  if (!valid) return;
  ReplicaGroups::Transposition how;
  std::map<std::pair<int64_t, int64_t>, int64_t> indexes;
  for (auto cut = cuts.begin(); *cut != count; ++cut) {
    const std::pair factor(*cut, *std::next(cut));
    if (std::ranges::count(factors, factor) == 0) how.order.push_back(how.dimensions.size());
    indexes[factor] = how.dimensions.size();
    how.dimensions.push_back(factor.second / factor.first);
  }
  std::vector<int64_t> sizes;
  for (const auto& factor : factors) {
    if (!indexes.contains(factor)) return;
    how.order.push_back(indexes[factor]);
    sizes.push_back(factor.second / factor.first);
  }
  if (ElementCount(how.dimensions) != count || ElementCount(sizes) == 0) return;
  groups.transpositions.push_back(how);
  groups.group_size = ElementCount(sizes);
}

}  // namespace

void ReplicaGroups::AddField(ProtoFile& file, const ProtoField& field) {
  constexpr int kOldList = 49, kList = 87, kIota = 92, kMeshAxes = 93;
  if (field.number == kOldList) AddListedGroup(file, field.bytes, *this);
  if (field.number == kIota) SetIotaGroups(file, field.bytes, *this);
  if (field.number == kMeshAxes) SetMeshGroups(file, field.bytes, *this);
  if (field.number != kList) return;
  ForEachProtoField(file, field.bytes, [&](const ProtoField& inner) {
    if (inner.number == 1) AddListedGroup(file, inner.bytes, *this);
    if (inner.number == 2) SetIotaGroups(file, inner.bytes, *this);  // Until XLA gave these a field of their own.
  });
}

std::vector<int64_t> ReplicaGroups::Expand() const {
  std::vector<int64_t> expanded = ids;
  for (const Transposition& how : transpositions) {
    expanded = Transposed(std::move(expanded), how);
    if (expanded.empty()) break;
  }
  if (group_size <= 0 || expanded.size() % group_size != 0) expanded.clear();
  return expanded;
}

size_t ReplicaGroups::bytes() const {
  size_t numbers = ids.size();
  for (const Transposition& how : transpositions) numbers += how.dimensions.size() + how.order.size();
  return sizeof(*this) + numbers * sizeof(int64_t);
}

}  // namespace ndtrace::xplane
