#include "tests/sim/config.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/limits.h"
#include "tests/sim/random.h"

namespace ndtrace::sim {
namespace {

std::string Word(const auto& names, auto value) { return std::string(names[static_cast<size_t>(value)]); }

bool ExpertsFit(const Layout& layout) {
  if (layout.ep == 1) return true;
  const int pool = layout.dp * layout.cp * (layout.framework == Framework::kTorchtitan ? layout.tp : 1);
  return pool % layout.ep == 0 && !layout.dp_outermost && layout.sharding != Sharding::kHsdp;
}

void DrawSharding(Random& random, Layout& layout) {
  using enum Sharding;
  switch (layout.framework) {
    case Framework::kMegatron:
      layout.sharding = random.Pick({kDdp, kZero1});
      break;
    case Framework::kTorchtitan:
      layout.sharding = layout.dp >= 4 ? random.Pick({kFsdp, kHsdp}) : kFsdp;
      if (layout.dp == layout.world_size() && random.Chance(0.4)) layout.sharding = kDdp;
      break;
    case Framework::kDeepSpeed:
      // Its pipeline engine refuses ZeRO-2 and ZeRO-3.
      layout.sharding = layout.pp > 1 ? random.Pick({kDdp, kZero1}) : random.Pick({kDdp, kZero1, kZero2, kFsdp});
  }
  layout.replicas = layout.sharding == kHsdp ? 2 : 1;
  layout.overlap = layout.framework == Framework::kTorchtitan || layout.sharding == kFsdp || random.Chance(0.6);
}

void DrawPipeline(Random& random, Layout& layout) {
  layout.microbatches = random.Pick({1, 1, 2, 4});
  if (layout.pp == 1) return;
  layout.microbatches = layout.pp * random.Pick({1, 2});
  switch (layout.framework) {
    case Framework::kMegatron:
      layout.schedule = random.Pick({Schedule::k1F1B, Schedule::k1F1B, Schedule::kInterleaved});
      layout.exchange = random.Pick({Exchange::kBatched, Exchange::kUnbatched, Exchange::kPairs});
      layout.dp_outermost = random.Chance(0.2);
      break;
    case Framework::kTorchtitan:
      layout.schedule = random.Pick({Schedule::kGpipe, Schedule::k1F1B, Schedule::kInterleaved});
      break;
    case Framework::kDeepSpeed:
      layout.exchange = Exchange::kPairs;
  }
  layout.tied_embeddings = layout.framework != Framework::kTorchtitan && random.Chance(0.6);
  if (layout.schedule == Schedule::kInterleaved) {
    layout.chunks = random.Pick({2, 2, 3});
  } else {
    layout.microbatches += random.Below(2);
  }
}

}  // namespace

std::string Layout::Mesh() const {
  return absl::StrCat(dp_outermost ? absl::StrFormat("dp=%d,pp=%d", dp, pp) : absl::StrFormat("pp=%d,dp=%d", pp, dp),
                      cp > 1 ? absl::StrCat(",cp=", cp) : "", ",tp=", tp);
}

std::string Layout::ToString() const {
  std::string text = absl::StrCat(Word(kFrameworkNames, framework), " ", Mesh(), ep > 1 ? absl::StrCat(" ep=", ep) : "",
                                  " ", Word(kShardingNames, sharding), overlap ? " overlap" : "",
                                  sequence_parallel ? " sp" : "", " microbatches=", microbatches, " layers=", layers);
  if (pp > 1) {
    absl::StrAppend(&text, " ", Word(kScheduleNames, schedule), " chunks=", chunks, " ", Word(kExchangeNames, exchange),
                    tied_embeddings ? " tied" : "");
  }
  return absl::StrCat(text, clips_gradients ? " clip" : "", logs_loss ? " loss" : "", barrier ? " barrier" : "",
                      eager_init ? " eager" : "", ring_as_all_to_all ? " all-to-all-ring" : "",
                      cpu_optimizer ? " cpu-optimizer" : "", lookups ? " lookups" : "", serves ? " serving" : "");
}

std::string_view Fault::finding() const {
  if (kind == kPauses) return kFaultNames[kSlowHost];
  return kFaultNames[kind == kRaggedBatches || kind == kSlowLookups ? kDataImbalance : kind];
}

absl::Status Validate(const Config& config) {
  const Layout& layout = config.layout;
  const auto refuse = [](const char* reason) { return absl::InvalidArgumentError(reason); };
  if (std::min({layout.pp, layout.dp, layout.cp, layout.tp, layout.ep, layout.replicas, layout.microbatches,
                layout.chunks, layout.layers, layout.kernels_per_layer, config.steps, config.ranks_per_host}) < 1) {
    return refuse("sizes and counts must be at least 1");
  }
  if (1.0 * layout.pp * layout.dp * layout.cp * layout.tp > kMaxRanks) return refuse("the job has too many ranks");
  if (!ExpertsFit(layout)) return refuse("ep must divide dp x cp, and goes with neither HSDP nor dp outermost");
  if ((layout.sharding == Sharding::kHsdp) != (layout.replicas > 1) || layout.dp % layout.replicas != 0) {
    return refuse("HSDP, and nothing else, needs 2 or more replicas, which must divide dp");
  }
  const bool interleaved = layout.schedule >= Schedule::kInterleaved;
  if (interleaved != (layout.chunks > 1) ||
      (interleaved && (layout.pp == 1 || (!layout.v_shaped() && layout.microbatches % layout.pp != 0)))) {
    return refuse("interleaving, and nothing else, needs 2 or more chunks and stages, and pp must divide microbatches");
  }
  if ((layout.v_shaped() && (layout.chunks != 2 || layout.tied_embeddings)) ||
      (layout.schedule == Schedule::kDualPipeV && layout.microbatches < 2 * layout.pp)) {
    return refuse("a V has 2 chunks and no tied embeddings, and DualPipeV needs twice as many microbatches as stages");
  }
  if (layout.serves && layout.world_size() != layout.tp) return refuse("a server has only tensor-parallel ranks");
  if (config.fault.kind == Fault::kSlowLookups && !layout.lookups) return refuse("the layout has no lookups");
  if (config.fault.period < 0 || (config.fault.kind == Fault::kRaggedBatches && config.fault.size >= 1)) {
    return refuse("the fault's period or size is out of range");
  }
  const int lowest = config.fault.kind == Fault::kDataImbalance || config.fault.kind == Fault::kPauses ? -1 : 0;
  if (config.fault.rank < lowest || config.fault.rank >= layout.world_size() || config.fault.size < 0) {
    return refuse("the fault's rank or size is out of range");
  }
  if (config.record_from < 0 || config.record_from >= std::min<double>(config.record_to, config.steps)) {
    return refuse("the recording must begin before it and the job end");
  }
  return absl::OkStatus();
}

Layout RandomLayout(uint64_t seed, int max_ranks) {
  Random random({seed});
  Layout layout;
  layout.framework = random.Pick({Framework::kMegatron, Framework::kTorchtitan, Framework::kDeepSpeed});
  do {
    layout.pp = random.Pick({1, 1, 1, 2, 2, 3, 4, 4, 8});
    layout.dp = random.Pick({1, 2, 2, 3, 4, 4, 8});
    layout.cp = random.Pick({1, 1, 1, 2, 2, 4});
    layout.tp = random.Pick({1, 1, 1, 2, 2, 4, 8});
    if (layout.framework == Framework::kDeepSpeed && layout.pp * layout.tp > 1) layout.cp = 1;
  } while (layout.world_size() < 2 || layout.world_size() > std::max(max_ranks, 2));
  DrawSharding(random, layout);
  DrawPipeline(random, layout);
  layout.ep = random.Pick({1, 1, 1, 1, 2, 4});
  if (!ExpertsFit(layout)) layout.ep = 1;
  // Megatron asks for it where experts meet tensor parallelism.
  layout.sequence_parallel =
      layout.tp > 1 && layout.framework != Framework::kDeepSpeed && (layout.ep > 1 || random.Chance(0.6));
  layout.clips_gradients = random.Chance(0.8);
  layout.logs_loss = random.Chance(0.8);
  layout.barrier = random.Chance(0.3);
  layout.eager_init =
      layout.exchange == Exchange::kUnbatched || (layout.exchange != Exchange::kPairs && random.Chance(0.3));
  layout.layers = layout.pp > 1 ? random.Pick({1, 2, 2}) : random.Pick({2, 3, 4});
  layout.layer_ns = static_cast<int64_t>(random.Uniform(1.5, 6) * kMillisecond);
  layout.activation_bytes = uint64_t{1} << random.Pick({22, 23, 24, 25});
  layout.layer_bytes = uint64_t{3} << random.Pick({22, 23, 24, 25});
  return layout;
}

Fault RandomFault(const Layout& layout, uint64_t seed) {
  Random random({seed, 1});
  Fault fault{.rank = random.Below(layout.world_size()), .size = random.Uniform(0.1, 1)};
  while (true) {
    fault.kind = static_cast<Fault::Kind>(1 + random.Below(Fault::kLostOverlap));
    if (fault.kind == Fault::kStageImbalance && layout.pp == 1) continue;
    if (fault.kind == Fault::kDataImbalance && layout.dp == 1) continue;
    if (fault.kind == Fault::kLostOverlap && (layout.dp == 1 || !layout.overlap)) continue;
    // A link is slow only in comparison with another group's, so some axis must have more than one.
    if (fault.kind == Fault::kSlowLink &&
        std::max({layout.pp, layout.dp * layout.cp, layout.tp}) == layout.world_size()) {
      continue;
    }
    if (fault.kind == Fault::kSlowLink) fault.size = random.Uniform(2, 9);
    return fault;
  }
}

Config RandomJobWith(Traffic traffic, uint64_t seed, int max_ranks) {
  Random random({seed, 2});
  Config config{.seed = seed, .steps = 12, .names_copies = true};
  Layout& layout = config.layout;
  const auto draw_until = [&](const auto& suits) {
    do {
      layout = RandomLayout(random.Next(), max_ranks);
    } while (!suits());
  };
  draw_until([] { return true; });
  switch (traffic) {
    case Traffic::kPlain:
      break;
    case Traffic::kEvaluations:
      config.interludes = {.evaluation_period = random.Pick({4, 5}), .evaluation_batches = random.Pick({1, 2, 4})};
      break;
    case Traffic::kCheckpoints:
      config.interludes = {.checkpoint_period = random.Pick({4, 5, 7}),
                           .checkpoint_by_rank_0 = random.Chance(0.5),
                           .barrier_after_checkpoint = random.Chance(0.5)};
      break;
    case Traffic::kServing:
      layout = {.tp = random.Pick({2, 4}), .layers = random.Pick({4, 8}), .serves = true};
      config.steps = 40;
      break;
    case Traffic::kCpuOptimizer:
      draw_until([&] { return layout.pp == 1 && layout.dp > 1 && layout.framework == Framework::kDeepSpeed; });
      layout.sharding = Sharding::kZero2;
      layout.cpu_optimizer = true;
      break;
    case Traffic::kAllToAllRing:
      draw_until([&] { return layout.cp > 1 && layout.ep == 1 && layout.framework == Framework::kTorchtitan; });
      layout.ring_as_all_to_all = true;
      break;
    case Traffic::kSplitBackward:
      draw_until([&] { return layout.pp > 1 && layout.pp <= 4 && layout.framework == Framework::kTorchtitan; });
      layout.schedule = random.Pick({Schedule::kInterleavedZeroBubble, Schedule::kZbv, Schedule::kDualPipeV});
      layout.chunks = 2;
      layout.microbatches = layout.pp * random.Pick({2, 3});
      config.steps = 6;
      break;
    case Traffic::kCustomCollective:
      draw_until([&] { return layout.tp > 1 || layout.dp == layout.world_size(); });
      config.custom_collective = "exchange_stage_a";
      break;
    case Traffic::kJitteringHosts:
      config.launch_ns = layout.layer_ns / layout.kernels_per_layer;
      config.host_jitter = random.Uniform(0.2, 0.6);
  }
  return config;
}

Config WithRandomUnevenFault(Config config) {
  Random random({config.seed, 3});
  Layout& layout = config.layout;
  const int rank = random.Below(layout.world_size());
  const double size = random.Uniform(0.5, 2);
  const bool has_replicas = layout.dp > 1;
  switch (random.Below(has_replicas ? 7 : 5)) {
    case 0:
      config.fault = {Fault::kPauses, rank, size, random.Pick({3, 4})};
      break;
    case 1:
      config.fault = {Fault::kPauses, rank, size, Fault::kOccasional};
      break;
    case 2:
      config.fault = {Fault::kPauses, -1, size, 2};
      break;
    case 3:
      config.fault = {random.Pick({Fault::kPauses, Fault::kSlowGpu}), rank, size, 1, config.steps / 2};
      break;
    case 4:
      config.fault = {Fault::kSlowGpu, rank, size / 2};
      config.logging_rank = rank;
      break;
    case 5:
      config.fault = {Fault::kRaggedBatches, 0, random.Uniform(0.5, 0.8)};
      break;
    default:
      layout.lookups = true;
      config.fault = {Fault::kSlowLookups, layout.pp > 1 ? 0 : rank, 1 + size};
  }
  return config;
}

}  // namespace ndtrace::sim
