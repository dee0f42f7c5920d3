# Builds for tests/sanitize.sh and tests/fuzz/run.sh. The C++ library stays shared, so that the sanitizers can
# intercept its calls from the agent too. NDEBUG stays, as the libraries of deploy/install-deps.sh were built with it.

set(CMAKE_CXX_FLAGS_RELEASE "-O1 -fno-omit-frame-pointer -gline-tables-only -DNDEBUG -DNDTRACE_SANITIZED")
if(NDTRACE_SANITIZER STREQUAL "address")
  # Calls through the C interfaces of CUDA and NCCL use our own declarations of their types.
  string(APPEND CMAKE_CXX_FLAGS " -fsanitize=address,undefined -fno-sanitize=function -D_GLIBCXX_ASSERTIONS")
elseif(NDTRACE_SANITIZER STREQUAL "thread")
  string(APPEND CMAKE_CXX_FLAGS " -fsanitize=thread")
else()
  message(FATAL_ERROR "NDTRACE_SANITIZER is '${NDTRACE_SANITIZER}'; choose address or thread.")
endif()
# The runtime is in the executable that loads the agent.
link_libraries(-Wl,-z,undefs)
