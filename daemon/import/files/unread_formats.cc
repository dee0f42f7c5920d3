#include "daemon/import/files/unread_formats.h"

#include <algorithm>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"

namespace ndtrace {
namespace {

struct UnreadFormat {
  const char* name;
  const char* advice;
  std::vector<std::string_view> marks;  // Any of these in its head, or any of the endings in its name.
  std::vector<std::string_view> endings;
};

}  // namespace

std::optional<absl::Status> RefuseKnownFormat(const std::filesystem::path& path, std::string_view head) {
  constexpr const char* kUseKineto = "profile the job with torch.profiler";
  const UnreadFormat formats[] = {
      {"the output of rocprofv3", kUseKineto, {"\"rocprofiler-sdk-tool\"", "rocpd_", R"("Kind","Agent_Id")"}, {}},
      {"a Chakra execution trace",
       "import the torch.profiler trace of the same steps",
       {"-chakra."},
       {".et", ".et.gz"}},
      {"a trace in Perfetto's format",
       "give the capture or the traces that it was made from",
       {},
       {".pftrace", ".perfetto-trace"}},
      {"a report of Nsight Compute", "it times single kernels; profile the job with Nsight Systems", {}, {".ncu-rep"}}};
  constexpr size_t kTarMagicOffset = 257;
  if (head.starts_with("PK\3\4") || head.substr(std::min(kTarMagicOffset, head.size())).starts_with("ustar"))
    return absl::InvalidArgumentError("is an archive that is cut off, piped or inside another one");
  const std::string name = path.filename().string();
  for (const UnreadFormat& format : formats) {
    if (std::ranges::any_of(format.marks, [&](std::string_view mark) { return head.find(mark) != head.npos; }) ||
        std::ranges::any_of(format.endings, [&](std::string_view ending) { return name.ends_with(ending); })) {
      return absl::InvalidArgumentError(
          absl::StrCat("is ", format.name, ", which ndtrace does not read (", format.advice, ")"));
    }
  }
  return std::nullopt;
}

}  // namespace ndtrace
