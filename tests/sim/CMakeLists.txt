ndtrace_library(ndtrace_sim ndtrace_timeline)

add_executable(ndtrace-sim main.cc)
target_link_libraries(ndtrace-sim PRIVATE ndtrace_sim)
set_target_properties(ndtrace-sim PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
