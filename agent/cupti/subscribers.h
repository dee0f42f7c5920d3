#pragma once

// CUPTI takes one subscriber, and does not tell it of others that it refuses. So their calls are wrapped.

#include <cstdint>

#include "agent/core/loaded_object.h"

namespace ndtrace::cupti {

// Leaves an import of any other function than cuptiSubscribe as it is.
void WrapSubscribe(const LoadedObject& caller, const LoadedObject::Import& import);

// How often another tool has been refused, in the life of the process.
uint32_t RefusedSubscribers();

}  // namespace ndtrace::cupti
