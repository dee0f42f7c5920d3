ndtrace_test(daemon/digest ndtrace_sim)
