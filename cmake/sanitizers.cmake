# Builds for tests/sanitize.sh and tests/fuzz/run.sh. The C++ library stays shared, so that the sanitizers can
# intercept its calls from the agent too. NDEBUG stays, as the libraries of deploy/install-deps.sh were built with it.

set(CMAKE_CXX_FLAGS_RELEASE "-O0 -gline-tables-only -DNDEBUG")
if(NDTRACE_SANITIZER STREQUAL "address")
  string(APPEND CMAKE_CXX_FLAGS " -fsanitize=address,undefined -D_GLIBCXX_ASSERTIONS")
elseif(NDTRACE_SANITIZER STREQUAL "thread")
  string(APPEND CMAKE_CXX_FLAGS " -fsanitize=thread")
else()
  message(FATAL_ERROR "NDTRACE_SANITIZER is '${NDTRACE_SANITIZER}'; choose address or thread.")
endif()
# The runtime is in the executable that loads the agent.
link_libraries(-Wl,-z,undefs)
