#pragma once

// Changes that mostly leave an input well-formed, so that it gets past the parser to the code behind it.

#include <random>
#include <string>

namespace ndtrace::fuzz {

using Random = std::mt19937_64;

// Changes one number, text, field or row, at any depth.
void MutateMessage(std::string& message, Random& random);

// One of libFuzzer's own changes.
void MutateBytes(std::string& bytes);

// Changes one number, string or line.
void MutateJson(std::string& text, Random& random);

}  // namespace ndtrace::fuzz
