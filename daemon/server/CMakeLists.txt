ndtrace_library(ndtrace_server ndtrace_output ndtrace_peer ndtrace_rpc ext::grpc)

add_executable(ndtraced main.cc)
target_link_libraries(ndtraced PRIVATE ndtrace_server)
