#pragma once

// The ways to number ranks. Each converts to int for arithmetic and printing, but nothing converts to one of them
// without saying so, and comparing two kinds does not compile.

#include <concepts>

namespace ndtrace {

// A rank of the whole job, as the launcher's RANK.
enum GlobalRank : int { kNoRank = -1 };

// A rank within one communicator, as ncclCommUserRank.
enum CommRank : int { kNoCommRank = -1 };

template <typename T>
concept RankNumber = std::same_as<T, GlobalRank> || std::same_as<T, CommRank>;

template <RankNumber A, RankNumber B>
requires(!std::same_as<A, B>) bool operator==(A, B) = delete;

}  // namespace ndtrace
