#pragma once

#include "agent/stacks/own_python.h"
#include "proto/stacks.pb.h"

namespace ndtrace::stacks {

// Every thread of this process and of the descendants that have no agent of their own, such as a loader's workers. With
// a `python`, they have their stacks.
pb::ProcessStacks DescribeAllThreads(const OwnPython* python);

}  // namespace ndtrace::stacks
