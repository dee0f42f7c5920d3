// The agent's reader of Python stacks. An input is the memory of an interpreter.

#include "tests/fuzz/target.h"
#include "tests/support/python_image.h"

namespace ndtrace::fuzz {
namespace {

void RunStacks(std::string_view input, Depth /*depth*/, const fs::path& /*folder*/) {
  PythonImage image;
  image.bytes = input;
  for (const std::vector<StackFrame>& stack : image.ReadStacks()) NoteOutcome(std::string(stack.size(), 'f'));
}

std::vector<std::string> StackSeeds(const fs::path& /*folder*/) { return {PythonImage().bytes}; }

// A torn read mostly leaves a pointer to something else.
void MutateMemory(std::string& input, Random& random) {
  const size_t words = input.size() / sizeof(uintptr_t);
  if (words == 0 || random() % 2 == 0) return MutateBytes(input);
  const uintptr_t address = PythonImage::kBase + random() % words * sizeof address;
  std::memcpy(&input[random() % words * sizeof address], &address, sizeof address);
}

}  // namespace

const Target kStacksTarget = {"stacks", RunStacks, StackSeeds, MutateMemory, [](std::string&, Random&) {}};

}  // namespace ndtrace::fuzz
