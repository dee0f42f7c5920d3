#pragma once

// Queries to the CUDA driver that the process has loaded. None creates a context or puts anything on a stream.

#include <optional>
#include <vector>

#include "proto/records.pb.h"

namespace ndtrace {

// Nothing until cuInit has finished.
std::optional<std::vector<pb::Device>> DescribeDevices();

// A call that does nothing, for CUPTI to record. False if the driver has shut down.
bool PingDriver();

// On how many devices the primary context is active.
int CountPrimaryContexts();

// The device of the calling thread's context, or -1.
int CurrentDevice();

// Whether the stream is being captured into a graph. It changes nothing.
bool IsCapturing(void* stream);

// The newest major version of CUDA that the driver supports, or 0.
int DriverMajorVersion();

}  // namespace ndtrace
