add_subdirectory(doctor)
ndtrace_library(ndtrace_cli ndtrace_doctor ndtrace_page ndtrace_export ndtrace_import ndtrace_stubs ext::grpc)

add_executable(ndtrace-cli main.cc)
target_link_libraries(ndtrace-cli PRIVATE ndtrace_cli)
