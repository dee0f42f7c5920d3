ndtrace_test(daemon/timeline ndtrace_sim)
