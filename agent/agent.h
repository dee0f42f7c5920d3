#pragma once

namespace ndtrace {

// Whether the user or the site has turned the agent off.
bool AgentDisabled();

// Sets the agent up, inside the job's first CUDA call. Only the first call does anything.
void StartAgent();

}  // namespace ndtrace
