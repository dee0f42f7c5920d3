#include "daemon/store/kernel_kinds.h"

#include <algorithm>
#include <cstdlib>
#include <span>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "base/text.h"

namespace ndtrace {
namespace {

using Texts = std::span<const std::string_view>;

// These count wherever they stand in a name.
constexpr std::string_view kCommunicationTexts[] = {
    "ncclKernel", "ncclDevKernel", "ncclSymDevKernel", "ncclSymkDevKernel", "deep_ep::",          "deep_ep_",
    "7deep_ep",   "dpsk::ep::",    "4dpsk2ep",         "nvshmem",           "cross_device_reduce"};

// The next two lists count only as whole words, in any case and with or without underscores.
// Libraries and mechanisms, in a function's name or namespace.
constexpr std::string_view kLibraryWords[] = {"nccl",        "nccldevkernel", "ncclkernel",      "mscclpp", "multimem",
                                              "userbuffers", "kuserbuffers",  "symmetricmemory", "symmmem"};
// Operations, in the function's own name. A namespace such as FlashInfer's trtllm_allreduce also has local kernels.
constexpr std::string_view kOperationWords[] = {"allreduce",     "allgather",      "reducescatter", "alltoall",
                                                "alltoallv",     "all2all",        "sendrecv",      "moea2adispatch",
                                                "moea2acombine", "multigpubarrier"};
// Reductions within one GPU borrow the name.
constexpr std::string_view kLocalWords[] = {"blockallreduce", "warpallreduce", "megamoe"};

// Inductor and XLA name a fused kernel after the operations around it, collectives included.
constexpr std::string_view kCompilerPrefixes[] = {"triton_poi_", "triton_red_", "triton_per_", "triton_tem_",
                                                  "triton_for_", "triton_spl_", "loop_",       "input_",
                                                  "wrapped_",    "fusion_"};
// In lower case. A product that is fused with a collective spends its time computing.
constexpr std::string_view kComputeTexts[] = {"at::native::", "2at6native", "gemm", "gemv",   "matmul", "nvjet",
                                              "cublas",       "cudnn",      "fmha", "flash_", "cub::",  "3cub"};

bool HoldsAny(std::string_view text, const auto& parts) {
  return std::ranges::any_of(parts, [&](std::string_view part) { return text.find(part) != std::string_view::npos; });
}

// "a::f" of "void a::f<int>(b::Params)". Template arguments and parameters name types that say little of the kernel.
std::string QualifiedFunction(std::string_view name) {
  const std::string whole = absl::StrReplaceAll(Demangle(std::string(name)), {{"(anonymous namespace)", ""}});
  std::string function;
  int depth = 0;
  for (const char c : whole) {
    if (c == '(' && depth == 0) break;
    depth += c == '<';
    if (depth == 0) function += c;
    depth -= c == '>' && depth > 0;
  }
  return function;
}

// The letters and digits of a name in lower case, and the places among them where a word begins or ends.
class NameWords {
 public:
  explicit NameWords(std::string_view name) {
    for (size_t i = 0; i < name.size(); ++i) {
      if (!absl::ascii_isalnum(name[i])) continue;
      const char before = i == 0 ? ' ' : name[i - 1], after = i + 1 == name.size() ? ' ' : name[i + 1];
      const bool capital = absl::ascii_isupper(name[i]) && (absl::ascii_islower(before) || absl::ascii_islower(after));
      edges_.push_back(capital || !absl::ascii_isalnum(before) ||
                       absl::ascii_isdigit(before) != absl::ascii_isdigit(name[i]));
      letters_ += absl::ascii_tolower(name[i]);
    }
    edges_.push_back(true);
  }

  const std::string& letters() const { return letters_; }

  bool HasAny(Texts words) const {
    for (const std::string_view word : words) {
      for (size_t at = letters_.find(word); at != std::string::npos; at = letters_.find(word, at + 1)) {
        if (edges_[at] && edges_[at + word.size()]) return true;
      }
    }
    return false;
  }

 private:
  std::string letters_;
  std::vector<bool> edges_;
};

bool IsNamedAsCommunication(std::string_view name) {
  if (HoldsAny(name, kCommunicationTexts) || name.ends_with(kTransferSuffix)) return true;
  // This spares nearly all names the demangling.
  if (const NameWords all(name); !HoldsAny(all.letters(), kLibraryWords) && !HoldsAny(all.letters(), kOperationWords)) {
    return false;
  }
  const std::string function = QualifiedFunction(name);
  const NameWords qualified(function);
  if (IsKnownToCompute(function) || qualified.HasAny(kLocalWords)) return false;
  const size_t scope = function.rfind(':');
  return qualified.HasAny(kLibraryWords) ||
         NameWords(function.substr(scope == std::string::npos ? 0 : scope)).HasAny(kOperationWords);
}

bool Communicates(std::string_view name, const CommunicationNames& names) {
  if (const auto decided = names.decided.find(name); decided != names.decided.end()) return decided->second;
  return HoldsAny(name, names.patterns) || IsNamedAsCommunication(name);
}

}  // namespace

CommunicationNames CommunicationNames::FromEnvironment() {
  CommunicationNames names;
  if (const char* extra = std::getenv("NDTRACE_COMMUNICATION_KERNELS")) {
    for (const absl::string_view entry : absl::StrSplit(extra, ',', absl::SkipWhitespace())) {
      names.patterns.emplace(absl::StripAsciiWhitespace(entry));
    }
  }
  return names;
}

KernelKind KindOfKernel(std::string_view name, const CommunicationNames& names) {
  if (Communicates(name, names)) return KernelKind::kCommunication;
  const std::string lower = absl::AsciiStrToLower(std::string(name));
  const auto holds_in_any_case = [&](std::string_view text) { return lower.find(text) != std::string::npos; };
  constexpr std::string_view kOptimizers[] = {"optimizer", "sgd", "adagrad", "rmsprop", "adafactor", "lamb_", "lion_"};
  if (HoldsAny(lower, kOptimizers)) return KernelKind::kOptimizer;
  if (holds_in_any_case("adam") && !holds_in_any_case("hadamard")) return KernelKind::kOptimizer;
  // PyTorch's and Apex's optimizers update lists of tensors with these. FSDP copies parameters with them too.
  const bool on_lists = name.find("multi_tensor_apply") != std::string_view::npos;
  return on_lists && !holds_in_any_case("copy") ? KernelKind::kOptimizer : KernelKind::kCompute;
}

bool IsKnownToCompute(std::string_view name) {
  return std::ranges::any_of(kCompilerPrefixes, [&](std::string_view prefix) { return name.starts_with(prefix); }) ||
         HoldsAny(absl::AsciiStrToLower(std::string(name)), kComputeTexts);
}

}  // namespace ndtrace
