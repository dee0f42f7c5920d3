ndtrace_test(daemon/server ndtrace_server ndtrace_cli ndtrace_sim)
