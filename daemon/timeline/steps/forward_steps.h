#pragma once

// Steps of a job that shows no backward pass and no optimizer: serving, or training that XLA has compiled whole.

#include "daemon/timeline/steps/step_bounds.h"

namespace ndtrace {

// Each pass through a model has the same collectives, whatever its shapes, and the work between two passes is unlike
// that between two layers. Empty if the collectives show no such passes. `repeats` are those of the kernels' names, if
// any.
StepList StepsByForwardPasses(const Digest& digest, const StepList& repeats);

// Tells prefill from decode, by replays of a CUDA graph or else by size. Steps that are all alike are kOther.
StepList WithServingKinds(const Digest& digest, StepList steps);

}  // namespace ndtrace
