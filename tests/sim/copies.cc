#include "tests/sim/copies.h"

#include <array>
#include <map>

#include "absl/strings/str_format.h"
#include "base/parallel.h"
#include "base/status.h"
#include "daemon/store/block_file.h"
#include "daemon/store/capture.h"
#include "tests/sim/random.h"
#include "tests/sim/recording.h"

namespace ndtrace::sim {
namespace {

// A rank's place in its replica.
using Place = std::array<int, 3>;
Place PlaceOf(const Job& job, int rank) {
  return {job.Coordinate(rank, kPp), job.Coordinate(rank, kCp), job.Coordinate(rank, kTp)};
}

// Rows name communicators by the process's own ids, and peers by their ranks in those, so only the head differs.
absl::Status CopyDigest(const std::filesystem::path& from, const pb::Meta& meta, const std::filesystem::path& to) {
  NDT_ASSIGN_OR_RETURN(const BlockReader reader, BlockReader::Open(from));
  NDT_ASSIGN_OR_RETURN(BlockWriter writer, BlockWriter::Create(to));
  pb::DigestHead head;
  NDT_RETURN_IF_ERROR(reader.Read(reader.blocks().front(), head));
  *head.mutable_meta()->mutable_process() = meta.process();
  *head.mutable_meta()->mutable_devices() = meta.devices();
  *head.mutable_meta()->mutable_communicators() = meta.communicators();
  NDT_RETURN_IF_ERROR(writer.Append(pb::BLOCK_DIGEST_HEAD, head));
  for (const Block& block : std::span(reader.blocks()).subspan(1)) NDT_RETURN_IF_ERROR(writer.Copy(reader, block));
  return absl::OkStatus();
}

absl::Status CopyPart(const Part& original, const Job& job, int host, const std::filesystem::path& folder) {
  pb::Manifest manifest = original.manifest;
  manifest.set_host(absl::StrFormat("sim%05d", host));
  manifest.set_part(Random({job.config().seed, 2, static_cast<uint64_t>(host)}).Next());
  if (original.manifest.clock_id() == original.manifest.host()) manifest.set_clock_id(manifest.host());
  const std::filesystem::path part = folder / PartName(manifest.part());
  std::filesystem::create_directories(part);
  int rank = host * job.config().ranks_per_host;
  for (pb::ProcessEntry& entry : *manifest.mutable_processes()) {
    const pb::Meta meta = DefinitionsOf(job, rank);
    const uint64_t instance = meta.process().instance();
    NDT_RETURN_IF_ERROR(CopyDigest(DigestPath(original.folder, entry.instance()), meta, DigestPath(part, instance)));
    entry.set_instance(instance);
    entry.set_rank(rank++);
  }
  return WriteManifest(part, manifest);
}

}  // namespace

absl::Status WriteWithCopies(const Config& config, int replicas, const std::filesystem::path& folder) {
  const Layout& layout = config.layout;
  if (replicas < 2 || replicas > layout.dp || layout.ep > 1 || layout.replicas > 1 || config.fault.rank < 0 ||
      layout.tp % config.ranks_per_host != 0 || !config.missing_ranks.empty()) {
    return absl::InvalidArgumentError(
        "copies need 2 to dp simulated replicas, whole hosts in a tensor group, and no experts, HSDP, missing ranks or "
        "fault that moves");
  }
  NDT_ASSIGN_OR_RETURN(const Job whole, Job::Plan(config));
  Config smaller = config;
  smaller.layout.dp = replicas;
  smaller.fault.rank = 0;
  NDT_ASSIGN_OR_RETURN(const Job plan, Job::Plan(smaller));
  std::map<std::pair<int, Place>, int> ranks;  // By replica and place.
  for (int rank = 0; rank < plan.world_size(); ++rank) ranks[{plan.Coordinate(rank, kDp), PlaceOf(plan, rank)}] = rank;
  smaller.fault.rank = ranks.at({0, PlaceOf(whole, config.fault.rank)});

  const std::filesystem::path originals = folder / "originals";
  NDT_ASSIGN_OR_RETURN(const Job simulated, Job::Run(smaller));
  NDT_RETURN_IF_ERROR(WriteCapture(simulated, originals));
  NDT_ASSIGN_OR_RETURN(const Capture capture, OpenCapture(originals));
  NDT_RETURN_IF_ERROR(ParallelFor(whole.HostOf(whole.world_size()), [&](size_t host) {
    const int first = host * config.ranks_per_host, replica = whole.Coordinate(first, kDp);
    const int original = replica == whole.Coordinate(config.fault.rank, kDp) ? 0 : 1 + replica % (replicas - 1);
    return CopyPart(capture.parts[simulated.HostOf(ranks.at({original, PlaceOf(whole, first)}))], whole, host, folder);
  }));
  std::filesystem::remove_all(originals);
  return absl::OkStatus();
}

}  // namespace ndtrace::sim
