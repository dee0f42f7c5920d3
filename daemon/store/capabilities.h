#pragma once

// What a capture's source can show. Code asks this, and never which tool wrote the capture.

#include "proto/capture.pb.h"

namespace ndtrace {

// The defaults are the agent's.
struct Capabilities {
  // Each GPU activity has a record. Otherwise a record stands for a whole phase, and gaps between records are waits.
  bool every_kernel = true;
  // Records say when the host launched them.
  bool launches = true;
  // A communication record includes its wait for peers. Otherwise it holds the transfer alone.
  bool waits = true;
  // Times are as measured, and each step follows the one before. Otherwise separate steps were laid end to end.
  bool continuous_time = true;
  // The recording had a window and counted its losses, so a process without a final count is incomplete.
  bool counts_losses = true;
};

Capabilities CapabilitiesOf(const pb::Manifest& manifest);
void SetCapabilities(const Capabilities& capabilities, pb::Manifest& manifest);

}  // namespace ndtrace
