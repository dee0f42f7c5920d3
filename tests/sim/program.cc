#include "tests/sim/program.h"

#include <algorithm>
#include <array>
#include <map>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"
#include "tests/sim/random.h"
#include "tests/sim/schedule.h"

namespace ndtrace::sim {
namespace {

constexpr int kComputeStream = 0;
constexpr int kNone = -1;
constexpr uint64_t kTokenBytes = 32 << 10;
constexpr int64_t kSmallKernelNs = 8 * kMicrosecond;
constexpr int64_t kCopiedBytesPerNs = 20;
constexpr int kTensorsPerLayer = 4;

class ProgramBuilder {
 public:
  ProgramBuilder(const Config& config, int stage) : config_(config), layout_(config.layout), stage_(stage) {
    last_on_stream_.fill(kNone);
    for (int role = 0; role < kRoleCount; ++role) sizes_[role] = MembersOf(layout_, 0, static_cast<Role>(role)).size();
  }

  std::vector<Instruction> Build() && {
    Barrier();
    Kernels(Instruction::kFill, 4, 4 * kSmallKernelNs);
    if (!ShardsParameters()) {
      Wait(Collective(kGradientGroup, kDp, pb::FUNCTION_BROADCAST, ModelBytes(), Phase::kBroadcast));
    }
    for (step_ = 0; step_ < config_.steps; ++step_) {
      if (layout_.serves) {
        Serve();
        continue;
      }
      Step();
      const auto is_due = [&](int period) { return period > 0 && (step_ + 1) % period == 0; };
      if (is_due(config_.interludes.evaluation_period)) Evaluate();
      if (is_due(config_.interludes.checkpoint_period)) SaveCheckpoint();
    }
    return std::move(program_);
  }

 private:
  bool Is(Framework framework) const { return layout_.framework == framework; }
  bool ShardsParameters() const { return layout_.sharding >= Sharding::kFsdp; }
  bool ShardsOptimizer() const { return layout_.sharding == Sharding::kZero1 || layout_.sharding == Sharding::kZero2; }
  // Megatron's --overlap-param-gather moves the gathering into the next step's first forward pass.
  bool GathersLate() const { return ShardsOptimizer() && Is(Framework::kMegatron) && layout_.overlap; }
  uint64_t ModelBytes() const { return layout_.layer_bytes * layout_.layers * layout_.chunks; }

  int Add(Instruction instruction) {
    instruction.step = step_;
    instruction.microbatch = microbatch_;
    instruction.interlude = interlude_;
    instruction.chunk = chunk_;
    instruction.gradients = half_;
    instruction.only_rank = only_rank_;
    instruction.graph = graph_;
    instruction.autograd = instruction.kernels > 0 && phase_ == Phase::kBackward && layout_.autograd_thread;
    const int index = program_.size();
    if (instruction.kernels > 0 || instruction.kind == Instruction::kHostWait) {
      // As in PyTorch, work on another stream first waits for what the current one holds.
      std::vector<int>& after = instruction.after;
      after.insert(after.end(), awaited_.begin(), awaited_.end());
      after.insert(after.end(), {last_on_stream_[kComputeStream], last_on_stream_[instruction.stream]});
      std::erase(after, kNone);
    }
    if (instruction.kernels > 0) {
      last_on_stream_[instruction.stream] = index;
      if (instruction.stream == kComputeStream) awaited_.clear();
    }
    program_.push_back(std::move(instruction));
    return index;
  }

  void Wait(int instruction) { awaited_.push_back(instruction); }
  void WaitForAll(std::vector<int>& instructions) {
    for (const int instruction : std::exchange(instructions, {})) Wait(instruction);
  }

  void Kernels(Instruction::Flavour flavour, int count, int64_t work_ns) {
    Add({.phase = phase_, .kernels = std::max(count, 1), .work_ns = work_ns, .flavour = flavour});
  }

  // From or to pageable memory, so the host waits for it.
  void Copy(Instruction::Copy direction, uint64_t bytes) {
    const int64_t work_ns = kSmallKernelNs / 4 + bytes / kCopiedBytesPerNs;
    Add({.kind = Instruction::kCopy,
         .phase = phase_,
         .kernels = 1,
         .work_ns = work_ns,
         .copy = direction,
         .bytes = bytes});
    Add({.kind = Instruction::kHostWait});
  }
  Instruction::Copy IfNamed(Instruction::Copy direction) const {
    return config_.names_copies ? direction : Instruction::kUnnamed;
  }

  void Push(std::string name) {
    if (config_.ranges) Add({.kind = Instruction::kPushRange, .range = std::move(name)});
  }
  void Pop() {
    if (config_.ranges) Add({.kind = Instruction::kPopRange});
  }

  // On the communicator's own stream. NCCL does nothing for a communicator of one rank.
  int Communicate(Instruction instruction) {
    const Role role = instruction.role;
    if (sizes_[role] == 1) return kNone;
    instruction.kernels = 1;
    instruction.stream = 1 + role;
    const int index = Add(std::move(instruction));
    if (config_.fault.kind == Fault::kLostOverlap && program_[index].kind == Instruction::kCollective) Wait(index);
    return index;
  }

  // `bytes` is the whole tensor's size.
  int Collective(Role role, Axis axis, pb::Function function, uint64_t bytes, Phase phase, uint8_t element_bytes = 2) {
    const bool in_shares = function != pb::FUNCTION_ALL_REDUCE && function != pb::FUNCTION_BROADCAST;
    return Communicate({.kind = Instruction::kCollective,
                        .phase = phase,
                        .axis = axis,
                        .role = role,
                        .function = function,
                        .bytes = in_shares ? bytes / sizes_[role] / element_bytes * element_bytes : bytes,
                        .element_bytes = element_bytes});
  }

  void Scalar(Role role, Phase phase = Phase::kAllReduce) {
    Wait(Collective(role, kNoAxis, pb::FUNCTION_ALL_REDUCE, 4, phase, 4));
  }

  void Barrier() {
    if (layout_.world_size() == 1 || (step_ < 0 && !layout_.barrier && !Is(Framework::kMegatron))) return;
    Scalar(kWorldGroup, Phase::kBarrier);
    Add({.kind = Instruction::kHostWait});
  }

  int TensorCollective(pb::Function function) {
    const Phase phase = function == pb::FUNCTION_ALL_REDUCE   ? Phase::kTpAllReduce
                        : function == pb::FUNCTION_ALL_GATHER ? Phase::kTpAllGather
                                                              : Phase::kTpReduceScatter;
    return Collective(kTensorGroup, kTp, function, static_cast<uint64_t>(tokens_ * layout_.activation_bytes), phase);
  }

  void AllToAll() {
    Wait(Collective(kExpertGroup, kEp, pb::FUNCTION_ALL_TO_ALL, layout_.activation_bytes, Phase::kEpAllToAll));
  }

  // Megatron passes keys and values round a ring. PyTorch gathers them, and passes their gradients round.
  // DeepSpeed trades the sequence for heads with all-to-alls: of queries, keys and values, and back of the output.
  void Attend(Instruction::Flavour flavour, int kernels, int64_t work_ns) {
    if (Is(Framework::kDeepSpeed) && layout_.cp > 1) {
      const auto trade = [&](int tensors) {
        for (int i = 0; i < tensors; ++i) {
          Kernels(Instruction::kElementwise, 1, kSmallKernelNs);
          Wait(Collective(kContextGroup, kCp, pb::FUNCTION_ALL_TO_ALL, layout_.activation_bytes, Phase::kCpExchange));
        }
      };
      trade(phase_ == Phase::kForward ? 3 : 1);
      Kernels(flavour, kernels, work_ns);
      return trade(phase_ == Phase::kForward ? 1 : 3);
    }
    const uint64_t bytes = layout_.activation_bytes / 2;
    const bool gathers = Is(Framework::kTorchtitan) && !layout_.ring_as_all_to_all;
    if (gathers) Wait(Collective(kContextGroup, kCp, pb::FUNCTION_ALL_GATHER, bytes * layout_.cp, Phase::kCpExchange));
    for (int turn = 0; turn < layout_.cp; ++turn) {
      int exchange = kNone;
      if (turn + 1 < layout_.cp && layout_.ring_as_all_to_all) {
        exchange = Collective(kContextGroup, kCp, pb::FUNCTION_ALL_TO_ALL, bytes * layout_.cp, Phase::kCpExchange);
        program_[exchange].to_next_only = true;
      } else if (turn + 1 < layout_.cp && (!gathers || phase_ == Phase::kBackward)) {
        exchange = Communicate({.kind = Instruction::kTransfers,
                                .phase = Phase::kCpExchange,
                                .axis = kCp,
                                .role = kContextGroup,
                                .bytes = bytes,
                                .transfers = {{true, 1}, {false, -1}}});
      }
      Kernels(flavour, kernels / layout_.cp, work_ns / layout_.cp);
      Wait(exchange);
    }
  }

  // Attention or the MLP, with the tensor-parallel traffic around it.
  void Block(bool attention) {
    const bool backward = phase_ == Phase::kBackward;
    const int share = backward && half_ == Instruction::kAll ? 1 : 2;
    const int kernels = layout_.kernels_per_layer / share;
    const auto work_ns = static_cast<int64_t>(tokens_ * layout_.layer_ns) / share;
    Kernels(Instruction::kElementwise, 1, kSmallKernelNs);
    if (layout_.sequence_parallel) Wait(TensorCollective(pb::FUNCTION_ALL_GATHER));
    if (attention) {
      Attend(backward ? Instruction::kAttentionGrad : Instruction::kAttention, kernels - 1, work_ns);
    } else {
      AllToAll();
      Kernels(backward ? Instruction::kMlpGrad : Instruction::kMlp, kernels - 1, work_ns);
      AllToAll();
    }
    const int sum = TensorCollective(layout_.sequence_parallel ? pb::FUNCTION_REDUCE_SCATTER : pb::FUNCTION_ALL_REDUCE);
    // Megatron computes the weights' gradient meanwhile.
    if (backward && Is(Framework::kMegatron)) Kernels(Instruction::kMlpGrad, 1, work_ns / 8);
    Wait(sum);
  }

  // Experts have a data group of their own, where more than one rank holds each.
  std::vector<int> OnDataGroups(pb::Function function, uint64_t bytes, Phase phase) {
    return {Collective(kGradientGroup, kDp, function, bytes, phase),
            layout_.ep > 1 ? Collective(kExpertGradientGroup, kDp, function, bytes, phase) : kNone};
  }

  std::vector<int> GatherParameters(uint64_t bytes) {
    return OnDataGroups(pb::FUNCTION_ALL_GATHER, bytes, Phase::kParamsAllGather);
  }

  void ReduceGradients(uint64_t bytes, bool last_microbatch) {
    // DeepSpeed's ZeRO-1 and ZeRO-2 all-reduce, and keep their share.
    const bool scatters = ShardsParameters() || (ShardsOptimizer() && !Is(Framework::kDeepSpeed));
    const std::vector<int> sums = scatters
                                      ? OnDataGroups(pb::FUNCTION_REDUCE_SCATTER, bytes, Phase::kGradsReduceScatter)
                                      : OnDataGroups(pb::FUNCTION_ALL_REDUCE, bytes, Phase::kGradsAllReduce);
    gradients_.insert(gradients_.end(), sums.begin(), sums.end());
    if (layout_.replicas == 1 || !last_microbatch) return;
    gradients_.push_back(Collective(kReplicaGroup, kDp, pb::FUNCTION_ALL_REDUCE, bytes / sizes_[kGradientGroup],
                                    Phase::kGradsAllReduce));
    if (sums[0] != kNone) program_.back().after.push_back(sums[0]);
  }

  // Each layer's parameters are asked for one layer ahead.
  void Layers(bool gathers, const auto& layer) {
    std::vector<int> gathered;
    if (gathers) gathered = GatherParameters(layout_.layer_bytes);
    for (int i = 0; i < layout_.layers; ++i) {
      WaitForAll(gathered);
      if (gathers && i + 1 < layout_.layers) gathered = GatherParameters(layout_.layer_bytes);
      layer();
    }
  }

  void Forward(const Action& action) {
    const int place = PlaceOfChunk(layout_, stage_, action.chunk);
    const bool first = place == 0, last = place == layout_.pp * layout_.chunks - 1;
    if (config_.fault.kind == Fault::kSlowHost) {
      Add({.kind = Instruction::kHostWait, .phase = Phase::kForward, .work_ns = 3 * layout_.layer_ns * layout_.layers});
    }
    Push("forward");
    if (first || last) {
      Add({.kind = Instruction::kCopy,
           .phase = phase_,
           .kernels = 1,
           .work_ns = kSmallKernelNs,
           .copy = IfNamed(Instruction::kToDevice),
           .bytes = kTokenBytes});
      if (Is(Framework::kMegatron)) {
        Wait(Collective(kTensorGroup, kTp, pb::FUNCTION_BROADCAST, kTokenBytes, Phase::kBroadcast, 8));
      }
    }
    if (first && layout_.lookups) Kernels(Instruction::kLookup, 1, layout_.layer_ns * layout_.layers);
    // In a pipeline, FSDP keeps the parameters for the whole step.
    const bool gathers = ShardsParameters() ? layout_.pp == 1 || action.microbatch == 0
                                            : GathersLate() && action.microbatch == 0 && step_ > 0;
    Layers(gathers, [&] {
      Block(/*attention=*/true);
      Block(/*attention=*/false);
    });
    for (int i = 0; last && i < 3; ++i) {  // The loss over a split vocabulary.
      Kernels(Instruction::kElementwise, 1, kSmallKernelNs);
      Wait(Collective(kTensorGroup, kTp, pb::FUNCTION_ALL_REDUCE, kTokenBytes / 2, Phase::kTpAllReduce, 4));
    }
    Kernels(Instruction::kElementwise, 1, kSmallKernelNs);
    Pop();
  }

  bool ReducesEachMicrobatch() const { return layout_.sharding >= Sharding::kZero2 && layout_.pp == 1; }
  bool ReducesInBackward() const { return layout_.overlap || layout_.sharding >= Sharding::kZero2; }

  void Backward(const Action& action) {
    const bool last_microbatch = action.microbatch == layout_.microbatches - 1;
    Push("backward");
    Layers(ShardsParameters() && layout_.pp == 1, [&] {
      Block(/*attention=*/false);
      Block(/*attention=*/true);
      if (half_ == Instruction::kInputs) return;
      if (!ReducesInBackward() || !(last_microbatch || ReducesEachMicrobatch())) return;
      ReduceGradients(layout_.layer_bytes, last_microbatch);
      if (!layout_.overlap) WaitForAll(gradients_);
    });
    Kernels(Instruction::kElementwise, 1, kSmallKernelNs);
    Pop();
  }

  // PyTorch calls autograd once for each parameter, and prepares each call with a small kernel on the main thread.
  void WeightGradients(const Action& action) {
    Push("backward");
    for (int layer = 0; layer < layout_.layers; ++layer) {
      for (int tensor = 0; tensor < kTensorsPerLayer; ++tensor) {
        Kernels(Instruction::kFill, 1, kSmallKernelNs / 4);
        program_.back().autograd = false;
        Kernels(Instruction::kMlpGrad, 2, layout_.layer_ns / kTensorsPerLayer);
      }
    }
    for (int layer = 0; layer < layout_.layers && action.microbatch == layout_.microbatches - 1; ++layer) {
      if (ReducesInBackward()) ReduceGradients(layout_.layer_bytes, /*last_microbatch=*/true);
    }
    Pop();
  }

  // The first chunk needs no gradients of its inputs, so PyTorch runs its whole backward pass as the second half.
  void HalfOfBackward(const Action& action) {
    const bool inputs = action.kind == Action::kInputGradients;
    if (PlaceOfChunk(layout_, stage_, action.chunk) == 0) {
      if (!inputs) Backward(action);
      return;
    }
    half_ = inputs ? Instruction::kInputs : Instruction::kWeights;
    inputs ? Backward(action) : WeightGradients(action);
    half_ = Instruction::kAll;
  }

  static Phase PhaseOfExchange(int parts) {
    constexpr std::pair<int, Phase> kPhases[] = {
        {Action::kSendForward, Phase::kForwardSend},
        {Action::kRecvForward, Phase::kForwardRecv},
        {Action::kSendBackward, Phase::kBackwardSend},
        {Action::kRecvBackward, Phase::kBackwardRecv},
        {Action::kSendForward | Action::kRecvBackward, Phase::kForwardSendBackwardRecv},
        {Action::kSendBackward | Action::kRecvForward, Phase::kBackwardSendForwardRecv},
        {Action::kSendForward | Action::kRecvForward, Phase::kForwardSendForwardRecv},
        {Action::kSendBackward | Action::kRecvBackward, Phase::kBackwardSendBackwardRecv}};
    for (const auto& [mask, phase] : kPhases) {
      if (mask == parts) return phase;
    }
    return Phase::kForwardBackwardSendRecv;
  }

  int Transfers(Role role, int parts) {
    Instruction instruction{.kind = Instruction::kTransfers,
                            .phase = PhaseOfExchange(parts),
                            .axis = kPp,
                            .role = role,
                            .bytes = layout_.activation_bytes / (layout_.sequence_parallel ? layout_.tp : 1)};
    if (parts & Action::kSendForward) instruction.transfers.push_back({true, 1});
    if (parts & Action::kSendBackward) instruction.transfers.push_back({true, -1});
    if (parts & Action::kRecvForward) instruction.transfers.push_back({false, -1});
    if (parts & Action::kRecvBackward) instruction.transfers.push_back({false, 1});
    return Communicate(std::move(instruction));
  }

  void ExchangeWithStages(int parts) {
    if (layout_.exchange == Exchange::kBatched) return Wait(Transfers(kPipelineGroup, parts));
    // Even stages send first and odd ones receive first, so that blocking calls cannot deadlock.
    using enum Action::Part;
    const bool even = stage_ % 2 == 0;
    std::vector<int> started;
    for (const int part : even ? std::array{kSendForward, kRecvForward, kSendBackward, kRecvBackward}
                               : std::array{kRecvForward, kSendForward, kRecvBackward, kSendBackward}) {
      if ((parts & part) == 0) continue;
      Role role = kPipelineGroup;
      if (layout_.exchange == Exchange::kPairs) {
        const bool to_next = part == kSendForward || part == kRecvBackward;
        role = to_next || layout_.pp == 2 ? kNextPair : kPreviousPair;
      } else if (layout_.pp == 2 && Is(Framework::kMegatron) &&
                 even != (part == kSendForward || part == kSendBackward)) {
        role = kWorldGroup;  // So that the two directions have a stream each.
      }
      started.push_back(Transfers(role, part));
    }
    WaitForAll(started);
  }

  void SendOrReceive(const Action& action) {
    const int transfer = Transfers(kPipelineGroup, action.parts);
    program_[transfer].transfers[0].steps = action.steps;
    if (action.kind == Action::kSend) return sends_.push_back(transfer);
    received_[{action.parts == Action::kRecvForward, action.chunk, action.microbatch}] = transfer;
  }

  void Run(const std::vector<Action>& schedule) {
    for (const Action& action : schedule) {
      microbatch_ = action.microbatch;
      chunk_ = action.chunk;
      const bool halved = action.kind == Action::kInputGradients || action.kind == Action::kWeightGradients;
      phase_ = action.kind == Action::kBackward || halved ? Phase::kBackward : Phase::kForward;
      if (action.kind == Action::kForward || phase_ == Phase::kBackward) {
        if (const auto input = received_.extract({phase_ == Phase::kForward, chunk_, microbatch_}))
          Wait(input.mapped());
      }
      if (action.kind == Action::kForward) Forward(action);
      if (action.kind == Action::kBackward) Backward(action);
      if (halved) HalfOfBackward(action);
      if (action.kind == Action::kExchange) ExchangeWithStages(action.parts);
      if (action.kind == Action::kSend || action.kind == Action::kRecv) SendOrReceive(action);
    }
    WaitForAll(sends_);
    microbatch_ = -1;
    chunk_ = 0;
  }

  void FinishGradients() {
    if (!ReducesInBackward()) ReduceGradients(ModelBytes(), /*last_microbatch=*/true);
    WaitForAll(gradients_);
    if (layout_.sequence_parallel) {  // The layer norms' gradients.
      Wait(Collective(kTensorGroup, kTp, pb::FUNCTION_ALL_REDUCE, kTokenBytes, Phase::kTpAllReduce));
    }
    if (layout_.tied_embeddings && layout_.pp > 1 && (stage_ == 0 || stage_ == layout_.pp - 1)) {
      Wait(Collective(kEmbeddingGroup, kPp, pb::FUNCTION_ALL_REDUCE, 2 * layout_.layer_bytes,
                      Phase::kEmbeddingGradsAllReduce));
    }
  }

  // As with ZeRO-Offload, each rank's host updates its own share.
  void OptimizeOnHost() {
    const uint64_t tensor_bytes = layout_.layer_bytes / layout_.dp;
    Push("optimizer");
    for (int layer = 0; layer < layout_.layers; ++layer) {
      Kernels(Instruction::kElementwise, 2, 4 * kSmallKernelNs);
      Copy(Instruction::kToHost, 2 * tensor_bytes);
    }
    Scalar(kGradientGroup);
    Copy(Instruction::kToHost, 4);
    Add({.kind = Instruction::kHostWait, .pause_ns = 2 * layout_.layer_ns * layout_.layers});
    for (int layer = 0; layer < layout_.layers; ++layer) Copy(Instruction::kToDevice, tensor_bytes);
    Pop();
  }

  void Optimize() {
    if (layout_.cpu_optimizer) return OptimizeOnHost();
    Push("optimizer");
    if (layout_.clips_gradients) {
      Kernels(layout_.named_optimizer ? Instruction::kNorm : Instruction::kElementwise, 2, 4 * kSmallKernelNs);
      if (Is(Framework::kMegatron)) {
        Scalar(ShardsOptimizer() ? kWorldGroup : kModelGroup);
      } else {
        if (layout_.sharding != Sharding::kDdp) Scalar(kGradientGroup);
        Scalar(kTensorGroup);
        Scalar(kPipelineGroup);
      }
      Kernels(Instruction::kElementwise, 2, kSmallKernelNs);
    }
    if (step_ == 0) Kernels(Instruction::kFill, 2 * layout_.layers, 4 * kSmallKernelNs);  // Its state.
    Kernels(layout_.named_optimizer ? Instruction::kAdam : Instruction::kElementwise, 3,
            layout_.layer_ns * layout_.layers * layout_.chunks / 4);
    Pop();
  }

  void Step() {
    Push(absl::StrCat("step ", step_));
    Add({.kind = Instruction::kBeginStep});
    Run(ScheduleOf(layout_, stage_));
    phase_ = Phase::kOptimizer;
    FinishGradients();
    Optimize();
    phase_ = Phase::kCompute;
    if (ShardsOptimizer() && !GathersLate()) {
      std::vector<int> gathered = GatherParameters(ModelBytes());
      WaitForAll(gathered);
    }
    LogOnOneRank();
    if (layout_.logs_loss) ReadLoss();
    if (layout_.barrier) Barrier();
    Pop();
  }

  void LogOnOneRank() {
    only_rank_ = config_.logging_rank;
    if (only_rank_ >= 0) Kernels(Instruction::kElementwise, 1, kSmallKernelNs);
    only_rank_ = -1;
  }

  void ReadLoss() {
    if (stage_ == (layout_.v_shaped() ? 0 : layout_.pp - 1)) Scalar(layout_.replicas > 1 ? kLossGroup : kGradientGroup);
    Copy(IfNamed(Instruction::kToHost), 4);
  }

  void Evaluate() {
    interlude_ = Instruction::kEvaluation;
    // A pipeline splits each batch as it does in training.
    const int microbatches = config_.interludes.evaluation_batches * (layout_.pp > 1 ? layout_.microbatches : 1);
    Run(EvaluationSchedule(layout_, stage_, microbatches));
    phase_ = Phase::kCompute;
    ReadLoss();
    interlude_ = Instruction::kInStep;
  }

  // The parameters and the optimizer's two moments go to the host, which then writes them.
  void SaveCheckpoint() {
    interlude_ = Instruction::kCheckpoint;
    only_rank_ = config_.interludes.checkpoint_by_rank_0 ? 0 : -1;
    for (int tensor = 0; tensor < 3 * layout_.layers * layout_.chunks; ++tensor) {
      Copy(Instruction::kToHost, layout_.layer_bytes);
    }
    const int64_t passes = layout_.layers * layout_.chunks * (layout_.microbatches + layout_.pp);
    Add({.kind = Instruction::kHostWait, .pause_ns = 10 * layout_.layer_ns * passes});
    only_rank_ = -1;
    if (config_.interludes.barrier_after_checkpoint) Barrier();
    interlude_ = Instruction::kInStep;
  }

  // A prompt has its own length. Each pass ends with the choice of a token, which the host reads.
  void Serve() {
    const bool prefill = IsPrefill(config_, step_);
    Add({.kind = Instruction::kBeginStep});
    phase_ = Phase::kForward;
    tokens_ = prefill ? Random({config_.seed, static_cast<uint64_t>(step_)}).Pick({1.0, 1.5, 2.0, 3.0}) : 0.125;
    Copy(Instruction::kToDevice, static_cast<uint64_t>(tokens_ * kTokenBytes));
    if (!prefill) graph_ = program_.size();
    Layers(/*gathers=*/false, [&] {
      Block(/*attention=*/true);
      Block(/*attention=*/false);
    });
    graph_ = -1;
    Kernels(Instruction::kElementwise, 2, kSmallKernelNs);
    LogOnOneRank();
    Copy(Instruction::kToHost, 8);
  }

  const Config& config_;
  const Layout& layout_;
  const int stage_;
  std::array<int, kRoleCount> sizes_{};

  std::vector<Instruction> program_;
  int step_ = -1;
  int microbatch_ = -1;
  int chunk_ = 0;
  int only_rank_ = -1;
  int graph_ = -1;
  double tokens_ = 1;  // Against those of a training microbatch.
  Instruction::Gradients half_ = Instruction::kAll;
  Instruction::Interlude interlude_ = Instruction::kInStep;
  Phase phase_ = Phase::kCompute;
  std::array<int, 1 + kRoleCount> last_on_stream_{};
  std::vector<int> awaited_;    // By the compute stream, since its last instruction.
  std::vector<int> gradients_;  // Reductions that the optimizer has yet to wait for.
  std::vector<int> sends_;
  std::map<std::tuple<bool, int, int>, int> received_;  // By whether forward, the chunk and the microbatch.
};

}  // namespace

std::vector<Instruction> BuildProgram(const Config& config, int stage) { return ProgramBuilder(config, stage).Build(); }

bool IsPrefill(const Config& config, int step) {
  int first = 0;
  for (Random random({config.seed, 4}); first < step;) first += 5 + random.Below(8);
  return first == step;
}

}  // namespace ndtrace::sim
