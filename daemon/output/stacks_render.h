#pragma once

#include <nlohmann/json_fwd.hpp>
#include <span>
#include <string>

#include "daemon/analysis/hang/folded_stacks.h"

namespace ndtrace {

std::string RenderText(const FoldedStacks& stacks);
std::string RenderJson(const FoldedStacks& stacks);

// Printable lines, each after `indent`. Of a long stack, it keeps the innermost frames and the user's own.
std::string StackText(std::span<const StackFrame> innermost_first, const char* indent);
// A heading that names the ranks, and the stack below it.
std::string ThreadText(const FoldedThread& thread);

// Null for an empty stack.
nlohmann::ordered_json StackJson(std::span<const StackFrame> innermost_first);
nlohmann::ordered_json ThreadsJson(std::span<const FoldedThread> threads);

}  // namespace ndtrace
