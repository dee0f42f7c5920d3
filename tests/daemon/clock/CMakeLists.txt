ndtrace_test(daemon/clock ndtrace_sim)
