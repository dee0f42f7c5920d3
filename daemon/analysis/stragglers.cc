// Finds ranks whose own work or own host is slow. Waiting is neither, so a straggler's victims never qualify.

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "absl/strings/str_cat.h"
#include "base/statistics.h"
#include "base/text.h"
#include "daemon/analysis/finding.h"
#include "daemon/timeline/ranks.h"

namespace ndtrace {
namespace {

// Healthy GPUs of one kind differ by a few percent.
constexpr double kSlowRatio = 1.06;
// Stages are never quite equal: the first has no input gradient, and the last has the loss.
constexpr double kUnevenRatio = 1.07;
// Where the host sets the pace, ordinary differences between hosts show as idle time on the slowest.
constexpr double kLateRatio = 1.5;
constexpr double kLateShareOfCompute = 0.03;
constexpr double kSmallestShareOfStep = 0.01;
constexpr double kPersistence = 0.75;

using Series = std::vector<double>;  // By steady step.
using Measure = double (*)(const StepProfile&);

double ComputeOf(const StepProfile& step) { return step.time.compute; }
double BlocksOf(const StepProfile& step) { return step.blocks; }
double LatenessOf(const StepProfile& step) { return step.time.idle_host; }

// How one series stands to another.
struct Excess {
  double own = 0, usual = 0, ratio = 1;
  int steps_above = 0;  // By at least half the median excess.
  bool persists = false;

  Excess(const Series& series, const Series& reference) {
    Series differences;
    for (size_t step = 0; step < series.size(); ++step) differences.push_back(series[step] - reference[step]);
    usual = Median(reference);
    own = usual + Median(differences);
    ratio = usual > 0 ? own / usual : own > 0 ? HUGE_VAL : 1;
    for (const double difference : differences) steps_above += difference > 0 && 2 * difference >= own - usual;
    persists = steps_above >= kPersistence * static_cast<double>(series.size());
  }

  // Whether a like excess of thread blocks accounts for most of this excess of time.
  bool ExplainedBy(const Excess& blocks) const { return blocks.usual > 0 && 2 * (blocks.ratio - 1) > ratio - 1; }
};

class Stragglers {
 public:
  explicit Stragglers(Inquiry& inquiry) : inquiry_(inquiry), timeline_(inquiry.timeline), mesh_(timeline_.mesh) {}

  void Find() {
    FormPeerGroups();
    std::vector<int> alone;
    for (const auto& [key, peers] : peers_) {
      if (peers.size() == 1) alone.push_back(peers[0]);
      CompareCompute(peers);
    }
    FindShiftingData();
    ReportSlowRanks();
    CompareStages();
    for (const auto& [key, peers] : peers_) CompareHosts(peers, peers.size() > 1 ? peers : judged_);
    if (!alone.empty() && mesh_.world_size > 1) {
      inquiry_.caveats.push_back(absl::StrCat("No other rank does the work of ", NameRanks(inquiry_.GlobalRanks(alone)),
                                              ", so a slow GPU there is hard to tell from a long stage."));
    }
  }

 private:
  struct Suspect {
    int index;
    Excess compute;
    Excess blocks;
  };

  int CoordinateOf(int index, Axis axis) const { return mesh_.Coordinate(timeline_.ranks[index].rank, axis); }

  // For each step, the median over these ranks.
  Series Usual(std::span<const int> ranks, Measure measure) const {
    Series series;
    for (const int step : inquiry_.steps) {
      Series values;
      for (const int rank : ranks) values.push_back(measure(inquiry_.profiles[rank].steps[step]));
      series.push_back(Median(std::move(values)));
    }
    return series;
  }
  Series Own(int rank, Measure measure) const { return Usual({&rank, 1}, measure); }

  bool Matters(const Excess& excess, double ratio) const {
    return excess.persists && excess.ratio >= ratio &&
           excess.own - excess.usual >= kSmallestShareOfStep * inquiry_.step_ns;
  }

  std::string Comparison(const std::string& what, const Excess& excess, const std::string& others) const {
    return absl::StrCat(what, " ", FormatDuration(excess.own), " a step against ", FormatDuration(excess.usual), " ",
                        others, ", in ", excess.steps_above, " of ", Plural(inquiry_.steps.size(), "step"));
  }

  // Ranks of one stage do the same work. With no mesh, ranks that launch as many kernels are taken to.
  void FormPeerGroups() {
    std::vector<int> left_out;
    for (int index = 0; index < timeline_.ranks.size(); ++index) {
      const bool whole =
          std::ranges::all_of(inquiry_.steps, [&](int step) { return inquiry_.profiles[index].steps[step].present; });
      if (!whole || timeline_.ranks[index].accounts[pb::RECORD_ACTIVITY].lost() > 0) {
        left_out.push_back(index);
        continue;
      }
      const double kernels = Median(Own(index, [](const StepProfile& step) { return step.kernels; }));
      peers_[mesh_.known(kPp) ? CoordinateOf(index, kPp) : static_cast<int>(kernels)].push_back(index);
      judged_.push_back(index);
    }
    if (left_out.empty()) return;
    inquiry_.caveats.push_back("Lost records or steps leave " + NameRanks(inquiry_.GlobalRanks(left_out)) +
                               " unjudged.");
  }

  void CompareCompute(const std::vector<int>& peers) {
    const Series compute = Usual(peers, ComputeOf), blocks = Usual(peers, BlocksOf);
    for (const int index : peers) {
      const Excess excess(Own(index, ComputeOf), compute);
      if (Matters(excess, kSlowRatio)) suspects_.push_back({index, excess, {Own(index, BlocksOf), blocks}});
    }
  }

  void AddComputeFinding(const char* kind, std::span<const Suspect> suspects, const std::string& claim) {
    std::vector<int> indices;
    std::vector<double> scales(timeline_.ranks.size(), 1);
    for (const Suspect& suspect : suspects) {
      indices.push_back(suspect.index);
      scales[suspect.index] = 1 / suspect.compute.ratio;
    }
    const Suspect& worst = suspects.front();
    const char* others = std::string_view(kind) == "stage_imbalance" ? "on the usual stage" : "on its peers";
    Finding& finding = inquiry_.findings.emplace_back(Finding{kind,
                                                              inquiry_.GlobalRanks(indices),
                                                              absl::StrCat(inquiry_.Name(indices), " ", claim),
                                                              {Comparison("its kernels take", worst.compute, others)}});
    if (worst.blocks.usual > 0) {
      finding.evidence.push_back(
          std::abs(worst.blocks.ratio - 1) < 0.01
              ? "it launches as many thread blocks as they do"
              : absl::StrCat("it launches ", FormatShare(worst.blocks.ratio), " of their thread blocks"));
    }
    finding.fixed = [scales](uint32_t rank, const Task& task) {
      return task.Scaled(task.communicates() ? 1 : scales[rank], 1);
    };
  }

  // Slow ranks are told together, since fixing one of them alone may save nothing.
  void ReportSlowRanks() {
    std::ranges::sort(suspects_, std::greater(), [](const Suspect& suspect) { return suspect.compute.ratio; });
    std::map<int, int> slow_in_replica, in_replica;
    for (const int index : judged_) ++in_replica[CoordinateOf(index, kDp)];
    for (const Suspect& suspect : suspects_) ++slow_in_replica[CoordinateOf(suspect.index, kDp)];
    std::vector<Suspect> slow, loaded;
    for (const Suspect& suspect : suspects_) {
      // GPUs on every stage of one replica do not fail together, but they do get the same batch.
      const int replica = CoordinateOf(suspect.index, kDp);
      const bool whole_replica = replica >= 0 && mesh_.size(kPp) > 1 && slow_in_replica[replica] == in_replica[replica];
      (suspect.compute.ExplainedBy(suspect.blocks) || whole_replica ? loaded : slow).push_back(suspect);
    }
    if (!slow.empty()) {
      AddComputeFinding(
          "slow_gpu", slow,
          absl::StrCat(slow.size() == 1 ? "computes " : "compute up to ", FormatExcess(slow[0].compute.ratio),
                       " slower than ", slow.size() == 1 ? "its " : "their ", mesh_.size(kPp) > 1 ? "stage" : "peers"));
    }
    if (!loaded.empty() && !data_shifts_) {
      AddComputeFinding("data_imbalance", loaded,
                        absl::StrCat(loaded.size() == 1 ? "gets " : "get ", FormatExcess(loaded[0].compute.ratio),
                                     " more work than other replicas"));
    }
  }

  // Batches of unequal cost make another replica the slowest in each step.
  void FindShiftingData() {
    if (mesh_.size(kDp) < 2 || judged_.size() < timeline_.ranks.size()) return;
    std::map<int, std::vector<int>> replicas;
    for (const int index : judged_) replicas[CoordinateOf(index, kDp)].push_back(index);
    const size_t size = replicas.begin()->second.size();
    if (std::ranges::any_of(replicas, [&](const auto& replica) { return replica.second.size() != size; })) return;
    Series most, usual, most_blocks, usual_blocks;
    std::map<int, int> times_slowest;
    for (const int step : inquiry_.steps) {
      Series compute, blocks;
      for (const auto& [replica, ranks] : replicas) {
        compute.push_back(0), blocks.push_back(0);
        for (const int rank : ranks) {
          compute.back() += ComputeOf(inquiry_.profiles[rank].steps[step]) / static_cast<double>(size);
          blocks.back() += BlocksOf(inquiry_.profiles[rank].steps[step]);
        }
      }
      const size_t slowest = std::ranges::max_element(compute) - compute.begin();
      ++times_slowest[slowest];
      most.push_back(compute[slowest]), most_blocks.push_back(blocks[slowest]);
      usual.push_back(Median(compute)), usual_blocks.push_back(Median(blocks));
    }
    const Excess excess(most, usual), blocks(most_blocks, usual_blocks);
    const auto dominates = [&](const auto& entry) {
      return entry.second >= kPersistence * static_cast<double>(most.size());
    };
    if (!Matters(excess, kSlowRatio) || std::ranges::any_of(times_slowest, dominates)) return;
    if (!excess.ExplainedBy(blocks) && mesh_.size(kPp) == 1) return;
    if (!excess.ExplainedBy(blocks) && !Matters(excess, kSlowRatio * kSlowRatio)) return;
    data_shifts_ = true;
    inquiry_.findings.push_back({"data_imbalance",
                                 {},
                                 absl::StrCat("replicas get unequal work: in each step another one computes ",
                                              FormatExcess(excess.ratio), " longer"),
                                 {Comparison("the slowest replica takes", excess, "on the usual one")},
                                 (excess.own - excess.usual) / inquiry_.step_ns});
  }

  void CompareStages() {
    if (mesh_.size(kPp) < 2 || peers_.size() < 2) return;
    struct Stage {
      int number;
      Series compute, blocks;
    };
    std::vector<Stage> stages;
    for (const auto& [stage, peers] : peers_)
      stages.push_back({stage, Usual(peers, ComputeOf), Usual(peers, BlocksOf)});
    std::ranges::sort(stages, {}, [](const Stage& stage) { return Median(stage.compute); });
    const Stage &longest = stages.back(), &usual = stages[(stages.size() - 1) / 2];
    const Excess compute(longest.compute, usual.compute), blocks(longest.blocks, usual.blocks);
    if (!Matters(compute, kUnevenRatio)) return;
    std::vector<Suspect> suspects;
    for (const int index : peers_[longest.number]) suspects.push_back({index, compute, blocks});
    if (suspects.size() == 1 && blocks.usual > 0 && !compute.ExplainedBy(blocks)) {
      return AddComputeFinding(
          "slow_gpu", suspects,
          absl::StrCat("computes ", FormatExcess(compute.ratio), " slower than other stages with as much work"));
    }
    AddComputeFinding("stage_imbalance", suspects, "");
    Finding& finding = inquiry_.findings.back();
    finding.summary =
        absl::StrCat("stage ", longest.number, longest.number == mesh_.size(kPp) - 1 ? ", the last," : "", " computes ",
                     FormatExcess(compute.ratio), " longer than the usual stage, on ", NameRanks(finding.ranks));
    // Its layers have to go somewhere: every stage gets the mean.
    double mean_ns = 0;
    for (const Stage& stage : stages) mean_ns += Median(stage.compute) / static_cast<double>(stages.size());
    std::vector<double> scales(timeline_.ranks.size(), 1);
    for (const Stage& stage : stages) {
      for (const int index : peers_[stage.number]) scales[index] = Share(mean_ns, Median(stage.compute));
    }
    finding.fixed = [scales](uint32_t rank, const Task& task) {
      return task.Scaled(task.communicates() ? 1 : scales[rank], 1);
    };
  }

  void CompareHosts(const std::vector<int>& ranks, const std::vector<int>& peers) {
    const Series usual = Usual(peers, LatenessOf);
    const double compute_ns = Median(Usual(peers, ComputeOf));
    std::vector<int> late;
    std::vector<double> scales(timeline_.ranks.size(), 1);
    std::optional<Excess> worst;
    for (const int index : ranks) {
      const Excess excess(Own(index, LatenessOf), usual);
      if (!Matters(excess, kLateRatio) || excess.own - excess.usual < kLateShareOfCompute * compute_ns) continue;
      // Every host pauses now and then, so among many ranks some pause in a few steps running.
      if (excess.steps_above < 2 + (judged_.size() > 64) + (judged_.size() > 1024)) continue;
      late.push_back(index);
      scales[index] = 1 / excess.ratio;
      if (!worst || excess.own > worst->own) worst = excess;
    }
    if (!worst) return;
    inquiry_.findings.push_back(
        {"slow_host",
         inquiry_.GlobalRanks(late),
         absl::StrCat("the host of ", inquiry_.Name(late), " launches work ", FormatDuration(worst->own - worst->usual),
                      " a step later than its peers"),
         {Comparison("its GPU has nothing to run for", *worst, "on its peers"),
          "look at its CPU: data loading, garbage collection, logging or a busy core"},
         0,
         [scales](uint32_t rank, const Task& task) { return task.Scaled(1, scales[rank]); }});
  }

  Inquiry& inquiry_;
  const Timeline& timeline_;
  const Mesh& mesh_;
  std::map<int, std::vector<int>> peers_;
  std::vector<int> judged_;
  std::vector<Suspect> suspects_;
  bool data_shifts_ = false;
};

}  // namespace

void FindStragglers(Inquiry& inquiry) { Stragglers(inquiry).Find(); }

}  // namespace ndtrace
