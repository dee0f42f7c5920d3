#include "cli/fetch.h"

#include <iostream>

#include "base/status.h"
#include "base/text.h"
#include "cli/download.h"
#include "cli/report.h"
#include "daemon/timeline/digest_file.h"

namespace ndtrace {

absl::Status RunFetch(const FetchOptions& options) {
  NDT_ASSIGN_OR_RETURN(const Client client, Client::Connect(options.control.runtime_dir));
  pb::FetchRequest request;
  *request.mutable_job() = options.control.job;
  request.mutable_ranks()->Assign(options.ranks.begin(), options.ranks.end());
  request.set_recording(options.recording);
  if (options.recording == 0 && !options.ranks.empty()) {
    NDT_ASSIGN_OR_RETURN(const std::optional<uint64_t> held, RecordingIn(options.output));
    request.set_recording(held.value_or(0));
  }

  Download download(options.output);
  NDT_RETURN_IF_ERROR(client.Fetch(request, [&](const pb::FetchChunk& chunk) { return download.Take(chunk); }));
  NDT_RETURN_IF_ERROR(download.Finish());
  std::cerr << "Saved in " << Printable(download.folder().string()) << "\n";
  for (const auto& [part, problem] : download.undigested()) {
    std::cerr << "Making the digests here, as the daemon could not: " << Printable(problem) << "\n";
    WriteDigests(part).IgnoreError();  // The report meets the same fault, and names it.
  }
  return RunReport({.capture = download.folder(), .json = options.control.json, .name_capture = true});
}

}  // namespace ndtrace
