add_subdirectory(doctor)
ndtrace_library(ndtrace_cli ndtrace_doctor ndtrace_server ndtrace_page ndtrace_export ndtrace_import)

add_executable(ndtrace-cli main.cc)
target_link_libraries(ndtrace-cli PRIVATE ndtrace_cli)
