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

# Gives everything that links ndtrace_base the wrappers that tell the thread sanitizer about absl::Mutex.
function(ndtrace_wrap_abseil_mutex)
  target_sources(ndtrace_base PRIVATE ${PROJECT_SOURCE_DIR}/tests/support/tsan_mutex.cc)
  foreach(method 5Mutex4LockEv 5Mutex7TryLockEv 5Mutex6UnlockEv 7CondVar4WaitEPNS0_5MutexE
                 7CondVar15WaitWithTimeoutEPNS0_5MutexENS0_8DurationE)
    set(symbol _ZN4absl7debian3${method})
    target_link_options(ndtrace_base INTERFACE -Wl,--wrap=${symbol},--undefined=__wrap_${symbol})
  endforeach()
endfunction()
if(NDTRACE_SANITIZER STREQUAL "thread")
  cmake_language(DEFER CALL ndtrace_wrap_abseil_mutex)
endif()
