#pragma once

// The period finder: what a job repeats, as a sequence of tokens. A token stands for a kernel's name or an NCCL
// operation. It serves both the live step counter and the steps of a capture.

#include <cstdint>
#include <span>
#include <vector>

namespace ndtrace {

// Equal for an operation and its counterpart in another step.
uint32_t OperationToken(uint32_t communicator, int function, int32_t peer, uint64_t bytes);

class RepeatingPattern {
 public:
  // The pattern whose back-to-back repetition covers the longest stretch of `tokens`, starting where that stretch does.
  // Empty unless it repeats at least twice and its repetitions make up half of the tokens.
  static RepeatingPattern Find(std::span<const uint32_t> tokens);

  RepeatingPattern() = default;
  explicit RepeatingPattern(std::span<const uint32_t> tokens);

  const std::vector<uint32_t>& tokens() const { return tokens_; }
  size_t size() const { return tokens_.size(); }
  bool IsRotationOf(const RepeatingPattern& other) const;

  // Where whole repetitions begin, from the left and without overlap.
  std::vector<size_t> FindRepetitions(std::span<const uint32_t> tokens) const;
  // The same for a stream: whether `token` ends a repetition. `matched` is the stream's state, and starts at 0.
  bool EndsRepetition(uint32_t token, size_t& matched) const;

 private:
  std::vector<uint32_t> tokens_;
  // Knuth-Morris-Pratt: entry n is how much of the pattern still matches when it fails after n tokens.
  std::vector<uint32_t> borders_;
};

}  // namespace ndtrace
