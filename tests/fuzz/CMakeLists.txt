if(CMAKE_CROSSCOMPILING)
  return()
endif()

# libFuzzer's engine is a plain archive, which g++ can link too. Only clang's build has coverage for it to follow.
file(GLOB runtimes /usr/lib/llvm-*/lib/clang/*/lib/linux)
find_library(LIBFUZZER clang_rt.fuzzer_no_main-${CMAKE_SYSTEM_PROCESSOR} PATHS ${runtimes} REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_executable(ndtrace-fuzz ${sources})
target_link_libraries(ndtrace-fuzz PRIVATE ndtrace_node ndtrace_page ndtrace_export ndtrace_import ndtrace_sim agent_stacks
                                           ${LIBFUZZER})
set_target_properties(ndtrace-fuzz PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)

if(NDTRACE_SANITIZER STREQUAL "address")
  set(libraries base proto store clock digest timeline timeline_job timeline_matching timeline_steps timeline_mesh
                timeline_phases breakdown detectors what_if causes analysis page hang output export import jobs recording
                ingest monitor)
  list(TRANSFORM libraries PREPEND ndtrace_)
  foreach(library IN LISTS libraries ITEMS agent_stacks)
    target_compile_options(${library} PRIVATE -fsanitize=fuzzer-no-link -fno-sanitize-coverage=trace-cmp)
  endforeach()
  # The mutators are not under test.
  set_source_files_properties(mutate.cc wire.cc PROPERTIES COMPILE_OPTIONS "-O2;-fno-sanitize=all" SKIP_UNITY_BUILD_INCLUSION ON)
else()
  target_compile_options(ndtrace-fuzz PRIVATE -O0)
endif()
