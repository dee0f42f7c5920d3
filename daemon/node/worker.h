#pragma once

// Work that reads whole recordings runs in a child process with a memory limit, so that no capture can take the daemon
// down. The child is this same program.

#include <cstdint>
#include <optional>

#include "daemon/node/jobs/options.h"
#include "proto/history.pb.h"

namespace ndtrace {

inline constexpr uint64_t kDefaultWorkerMemoryMib = 4096;
// An automatic capture's report has this name in its folder, and report.json is beside it.
inline constexpr char kReportText[] = "report.txt";

// The findings of the report that was written into that folder.
pb::Events ReadFindings(const std::filesystem::path& capture);

// If this process is such a child, does its work and returns its exit code. `main` must call it first.
std::optional<int> RunIfWorker(int argc, char** argv);

// Sets the functions that write digests, count steps and write reports to ones that use such a child.
void UseWorkerProcesses(uint64_t memory_mib, NodeOptions& options);

}  // namespace ndtrace
