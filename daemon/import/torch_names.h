#pragma once

#include <cstdint>
#include <string_view>

#include "proto/records.pb.h"

namespace ndtrace {

// From the name of a call or kernel in any of its spellings, such as "_allgather_base" or "AllGather_RING_LL".
pb::Function FunctionNamed(std::string_view name);

// From PyTorch's name for a type or the C++ one; 0 if unknown.
uint8_t ElementBytes(std::string_view type);

}  // namespace ndtrace
