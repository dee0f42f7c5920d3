#pragma once

#include <cstdint>
#include <initializer_list>

namespace ndtrace::sim {

// SplitMix64. It costs nothing to seed, so each draw of a simulation can have a generator of its own, and unlike the
// standard distributions it gives the same numbers with every library.
class Random {
 public:
  Random(std::initializer_list<uint64_t> keys) {
    for (const uint64_t key : keys) state_ = Next() ^ key;
  }

  uint64_t Next() {
    uint64_t z = state_ += 0x9e3779b97f4a7c15;
    z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9;
    z = (z ^ (z >> 27)) * 0x94d049bb133111eb;
    return z ^ (z >> 31);
  }

  double Uniform(double low, double high) { return low + (high - low) * static_cast<double>(Next() >> 11) * 0x1p-53; }
  // Bell-shaped, with mean 0 and standard deviation 1, and within 3 of 0.
  double Bell() { return Uniform(-1, 1) + Uniform(-1, 1) + Uniform(-1, 1); }
  bool Chance(double probability) { return Uniform(0, 1) < probability; }
  int Below(int limit) { return static_cast<int>(Next() % limit); }

  template <typename T>
  T Pick(std::initializer_list<T> choices) {
    return choices.begin()[Below(choices.size())];
  }

 private:
  uint64_t state_ = 0;
};

}  // namespace ndtrace::sim
