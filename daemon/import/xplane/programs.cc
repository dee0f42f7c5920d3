#include "daemon/import/xplane/programs.h"

#include <algorithm>
#include <numeric>

#include "base/limits.h"

namespace ndtrace::xplane {
namespace {

constexpr size_t kMaxInstructionName = 256;
constexpr size_t kMaxHeldBytes = size_t{64} << 20;
constexpr size_t kMaxInstructions = size_t{1} << 21;  // In one computation.
constexpr uint64_t kMaxShapeBytes = uint64_t{1} << 44;

// The fields of HloInstructionProto.
enum InstructionField : uint8_t {
  kInstructionName = 1,
  kOpcode = 2,
  kShape = 3,
  kChannelId = 26,
  kInstructionId = 35,
  kOperandIds = 36,
  kCalledComputationIds = 38,
  kSourceTargetPairs = 52,
  kUseGlobalDeviceIds = 71,
};

struct ShapeSize {
  uint64_t bytes = 0;
  uint8_t element_bytes = 0;
};

// By xla::PrimitiveType. 0 for types of under a byte, and for those that are no numbers.
uint8_t PrimitiveBytes(uint64_t type) {
  constexpr uint8_t kBytes[] = {0, 1,  1, 2, 4, 8, 1, 2, 4, 8, 2, 4, 8, 0, 0, 8, 2,
                                0, 16, 1, 1, 0, 0, 1, 1, 1, 0, 0, 1, 1, 0, 0, 0, 1};
  return type < std::size(kBytes) ? kBytes[type] : 0;
}

// Of an array. A collective's operands are never tuples.
ShapeSize SizeOfShape(ProtoFile& file, ProtoBytes shape) {
  ShapeSize size;
  std::vector<int64_t> dimensions;
  ForEachProtoField(file, shape, [&](const ProtoField& field) {
    if (field.number == 2) size.bytes = size.element_bytes = PrimitiveBytes(field.value);
    if (field.number == 3) file.AppendNumbers(field, dimensions);
  });
  for (const uint64_t each : dimensions)
    size.bytes = each == 0 || size.bytes > kMaxShapeBytes / each ? 0 : size.bytes * each;
  return size;
}

pb::Function FunctionOfOpcode(std::string_view opcode) {
  constexpr std::pair<std::string_view, pb::Function> kOpcodes[] = {
      {"all-reduce", pb::FUNCTION_ALL_REDUCE},          {"all-gather", pb::FUNCTION_ALL_GATHER},
      {"reduce-scatter", pb::FUNCTION_REDUCE_SCATTER},  {"all-to-all", pb::FUNCTION_ALL_TO_ALL},
      {"collective-broadcast", pb::FUNCTION_BROADCAST}, {"collective-permute", pb::FUNCTION_SEND}};
  if (opcode.ends_with("-start")) opcode.remove_suffix(6);
  for (const auto& [name, function] : kOpcodes) {
    if (opcode == name) return function;
  }
  return pb::FUNCTION_UNKNOWN;
}

// One rank's part in the collectives that have the same participants.
struct Role {
  uint32_t communicator = 0;
  int source = -1;  // In a permutation, as ranks in the communicator.
  int target = -1;
};

class RoleFinder {
 public:
  RoleFinder(RankCalls& rank, size_t job_size, int64_t budget) : rank_(rank), job_size_(job_size), budget_(budget) {}

  Role RoleIn(const XlaPrograms::Participants* participants) {
    if (participants == nullptr || job_size_ == 0) return {};
    const auto [role, is_new] = roles_.try_emplace(participants);
    if (is_new && budget_ > 0) role->second = Find(*participants);
    return role->second;
  }

 private:
  Role Find(const XlaPrograms::Participants& participants) {
    std::vector<int64_t> devices = *participants.devices;
    if (devices.empty()) {
      devices.resize(job_size_);
      std::iota(devices.begin(), devices.end(), 0);
    }
    const ReplicaGroups& groups = participants.groups;
    const std::vector<int64_t> ids = groups.Expand();
    budget_ -= devices.size() + (ids.empty() && groups.group_size != 0 ? kMaxRanks : ids.size());
    const int64_t own = std::ranges::find(devices, rank_.process.rank()) - devices.begin();
    const auto is_device = [&](int64_t id) { return id >= 0 && id < std::ssize(devices); };
    if (!is_device(own) || !std::ranges::all_of(ids, is_device)) return {};
    if (groups.group_size == 0 || participants.permutes) {
      Role role{Communicator(devices)};
      for (size_t i = 0; i + 1 < ids.size(); i += 2) {
        if (ids[i] == own) role.target = ids[i + 1];
        if (ids[i + 1] == own) role.source = ids[i];
      }
      return role;
    }
    const size_t place = std::ranges::find(ids, own) - ids.begin();
    if (place == ids.size()) return {};
    std::vector<int64_t> members;
    for (int64_t i = 0; i < groups.group_size; ++i)
      members.push_back(devices[ids[place - place % groups.group_size + i]]);
    return {Communicator(members)};
  }

  uint32_t Communicator(const std::vector<int64_t>& devices) {
    std::vector<GlobalRank> members;
    members.reserve(devices.size());
    for (const int64_t device : devices) members.push_back(static_cast<GlobalRank>(device));
    const auto [id, is_new] = ids_.try_emplace(members);
    // One is left for the calls that have none.
    if (is_new && ids_.size() < kMaxCommunicators) id->second = AddCommunicator(rank_, "", "", members);
    return id->second;
  }

  RankCalls& rank_;
  const size_t job_size_;
  int64_t budget_;
  std::map<const XlaPrograms::Participants*, Role> roles_;
  std::map<std::vector<GlobalRank>, uint32_t> ids_;
};

}  // namespace

void XlaPrograms::Hold(ProtoFile& file, size_t bytes) {
  held_bytes_ += bytes;
  if (held_bytes_ > kMaxHeldBytes) {
    file.Fail(absl::ResourceExhaustedError("has programs whose collectives take more than 64 MiB"));
  }
}

// A DeviceAssignmentProto lists each partition's replicas, while an id in a group is replica x partitions + partition.
XlaPrograms::Assignment XlaPrograms::ReadAssignment(ProtoFile& file, ProtoBytes message) {
  Assignment assignment;
  std::vector<int64_t> listed;
  ForEachProtoField(file, message, [&](const ProtoField& field) {
    if (field.number == 1) assignment.replicas = field.value;
    if (field.number == 2) assignment.partitions = field.value;
    if (field.number != 3) return;
    ForEachProtoField(file, field.bytes, [&](const ProtoField& ids) { file.AppendNumbers(ids, listed); });
  });
  const uint64_t replicas = assignment.replicas, partitions = assignment.partitions;
  if (std::max(replicas, partitions) > kMaxRanks || replicas * partitions != listed.size() ||
      !std::ranges::all_of(listed, [](int64_t id) { return id >= 0 && id < kMaxRanks; })) {
    assignment = {};
    listed.clear();
  }
  std::vector<int64_t> devices(listed.size());
  for (size_t i = 0; i < listed.size(); ++i) devices[i % replicas * partitions + i / replicas] = listed[i];
  most_devices_ = std::max(most_devices_, devices.size());
  const auto [list, is_new] = device_lists_.insert(std::move(devices));
  if (is_new) Hold(file, sizeof(std::vector<int64_t>) + list->size() * sizeof(int64_t));
  assignment.devices = &*list;
  return assignment;
}

const XlaPrograms::Participants* XlaPrograms::ReadParticipants(ProtoFile& file, ProtoBytes instruction,
                                                               pb::Function function, const Assignment& assignment) {
  Participants participants{.permutes = function == pb::FUNCTION_SEND, .devices = assignment.devices};
  bool has_channel = false, global_ids = false;
  ForEachProtoField(file, instruction, [&](const ProtoField& field) {
    if (field.number == kChannelId) has_channel = field.value != 0;
    if (field.number == kUseGlobalDeviceIds) global_ids = field.value != 0;
    if (!participants.permutes) return participants.groups.AddField(file, field);
    if (field.number != kSourceTargetPairs) return;
    participants.groups.group_size = 2;
    for (const int end : {1, 2})
      file.AppendNumbers({.value = file.Find(field.bytes, end).value}, participants.groups.ids);
  });
  // Without global ids, the groups are of replicas or of partitions. That is the same where there is only one of the
  // other.
  const bool of_partitions = has_channel && !NeedsEveryRank(function);
  if (!global_ids && (of_partitions ? assignment.replicas : assignment.partitions) > 1) return nullptr;
  const auto [kept, is_new] = participants_.insert(std::move(participants));
  if (is_new) Hold(file, kept->groups.bytes());
  return &*kept;
}

// Returns the computation's collective if it has only one. `wrapped` has those of the computations before it.
std::optional<XlaPrograms::Collective> XlaPrograms::ReadComputation(ProtoFile& file, uint64_t program,
                                                                    ProtoBytes computation,
                                                                    const Assignment& assignment,
                                                                    const std::map<uint64_t, Collective>& wrapped) {
  // Newer versions put the computation's id above an instruction's own 32 bits, but not in the lists of operands.
  absl::flat_hash_map<uint32_t, ShapeSize> sizes;
  std::optional<Collective> only;
  size_t count = 0;
  ForEachProtoField(file, computation, [&](const ProtoField& instruction) {
    if (instruction.number != 2) return;
    std::string name, opcode;
    std::vector<int64_t> operands, called;
    ShapeSize size;
    uint32_t id = 0;
    ForEachProtoField(file, instruction.bytes, [&](const ProtoField& field) {
      if (field.number == kInstructionName) name = file.Text(field.bytes, kMaxInstructionName);
      if (field.number == kOpcode) opcode = file.Text(field.bytes, kMaxInstructionName);
      if (field.number == kShape) size = SizeOfShape(file, field.bytes);
      if (field.number == kInstructionId) id = field.value;
      if (field.number == kOperandIds) file.AppendNumbers(field, operands);
      if (field.number == kCalledComputationIds) file.AppendNumbers(field, called);
    });
    if (sizes.size() < kMaxInstructions) sizes[id] = size;
    Collective collective{FunctionOfOpcode(opcode)};
    if (collective.function != pb::FUNCTION_UNKNOWN) {
      for (const uint32_t operand : operands) {
        const auto found = sizes.find(operand);
        if (found == sizes.end()) continue;
        collective.bytes += found->second.bytes;
        collective.element_bytes = found->second.element_bytes;
      }
      collective.participants = ReadParticipants(file, instruction.bytes, collective.function, assignment);
    } else if ((opcode == "async-start" || opcode == "fusion") && called.size() == 1 && wrapped.contains(called[0])) {
      collective = wrapped.at(called[0]);
    } else {
      return;
    }
    Hold(file, 4 * sizeof(collective) + name.size());
    only = collectives_[{program, name}] = collective;
    ++count;
  });
  return count == 1 ? only : std::nullopt;
}

void XlaPrograms::Add(ProtoFile& file, uint64_t program, ProtoBytes hlo_proto) {
  constexpr int kModule = 1, kComputations = 3, kDeviceAssignment = 15, kComputationId = 5;
  const ProtoBytes module = file.Find(hlo_proto, kModule).bytes;
  const Assignment assignment = ReadAssignment(file, file.Find(module, kDeviceAssignment).bytes);
  std::map<uint64_t, Collective> wrapped;
  ForEachProtoField(file, module, [&](const ProtoField& field) {
    if (field.number != kComputations) return;
    if (const std::optional<Collective> only = ReadComputation(file, program, field.bytes, assignment, wrapped)) {
      wrapped[file.Find(field.bytes, kComputationId).value] = *only;
    }
  });
}

const XlaPrograms::Collective* XlaPrograms::Find(uint64_t program, const std::string& instruction) const {
  const auto found = collectives_.find({program, instruction});
  return found == collectives_.end() ? nullptr : &found->second;
}

void AddXlaCalls(std::span<const XlaPrograms::Kernel> kernels, size_t job_size, int64_t budget, RankCalls& rank,
                 CountedNotes& notes) {
  RoleFinder roles(rank, job_size, budget);
  rank.calls.reserve(rank.calls.size() + kernels.size());
  for (const XlaPrograms::Kernel& kernel : kernels) {
    const XlaPrograms::Collective collective =
        kernel.collective != nullptr ? *kernel.collective : XlaPrograms::Collective{kernel.function};
    const Role role = roles.RoleIn(collective.participants);
    if (role.communicator == 0) {
      ++notes[job_size == 0 && collective.participants != nullptr
                  ? "communication kernel(s) have no group, since their GPU's global id is unknown; import the "
                    "profiles of all hosts"
                  : "communication kernel(s) have no group in the profile's programs"];
    } else if (collective.participants->devices->empty()) {
      ++notes["operation(s) are of programs that do not list their devices, which are assumed to be in order"];
    }
    const auto add = [&](pb::Function function, uint64_t bytes, int peer) {
      rank.calls.push_back({.operation = {.time_ns = kernel.start_ns,
                                          .communicator = role.communicator,
                                          .function = static_cast<uint8_t>(function),
                                          .bytes = bytes,
                                          .element_bytes = collective.element_bytes,
                                          .peer = peer,
                                          .correlation = kernel.correlation},
                            .start_ns = kernel.start_ns,
                            .end_ns = kernel.end_ns,
                            .barrier = CommunicationCall::kNo});
    };
    if (collective.function == pb::FUNCTION_SEND) {
      if (role.target >= 0) add(pb::FUNCTION_SEND, collective.bytes, role.target);
      if (role.source >= 0) add(pb::FUNCTION_RECV, collective.bytes, role.source);
    } else if (collective.function == pb::FUNCTION_REDUCE_SCATTER) {
      const bool divided = role.communicator != 0;
      add(collective.function, collective.bytes / (divided ? rank.communicators[role.communicator - 1].size() : 1), -1);
      rank.calls.back().whole_buffer = !divided;
    } else if (collective.function != pb::FUNCTION_UNKNOWN) {
      // A broadcast comes from the first of its group.
      add(collective.function, collective.bytes,
          collective.function == pb::FUNCTION_BROADCAST && role.communicator != 0 ? 0 : -1);
    }
  }
}

}  // namespace ndtrace::xplane
