#pragma once

// What the targets share: small simulated captures to begin with, and what must hold for any capture that opens.

#include <cstdint>
#include <vector>

#include "daemon/timeline/timeline.h"
#include "google/protobuf/implicit_weak_message.h"
#include "tests/fuzz/target.h"
#include "tests/fuzz/wire.h"

namespace ndtrace::fuzz {

// Folders under `folder`, with segments and digests.
std::vector<fs::path> SimulateCaptures(const fs::path& folder);

// Holds any bytes as they are, and so stands for every kind of block.
using RawMessage = google::protobuf::internal::ImplicitWeakMessage;

// One field a block, numbered by its type.
Fields BlocksOf(const fs::path& file);

// What to make besides the report as text and JSON.
enum class Extra : uint8_t { kNothing, kPage, kPerfetto, kChromeJson, kCount };

void CheckOutputs(const Timeline& timeline, Extra extra, const fs::path& folder);

}  // namespace ndtrace::fuzz
