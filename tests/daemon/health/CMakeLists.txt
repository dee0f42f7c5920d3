ndtrace_test(daemon/health ndtrace_health ndtrace_output ndtrace_sim)
add_dependencies(daemon_health_test fake_nvml)
target_compile_definitions(daemon_health_test PRIVATE NDTRACE_FAKE_NVML="$<TARGET_FILE:fake_nvml>")
