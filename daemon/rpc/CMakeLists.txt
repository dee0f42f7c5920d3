ndtrace_library(ndtrace_rpc ndtrace_cluster ndtrace_stubs ext::grpc ext::httplib)
# Each of these has a large header-only library to itself.
set_source_files_properties(flags.cc metrics_server.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

add_executable(ndtraced main.cc)
target_link_libraries(ndtraced PRIVATE ndtrace_rpc)
