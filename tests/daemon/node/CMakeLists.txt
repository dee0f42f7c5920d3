ndtrace_test(daemon/node ndtrace_node ndtrace_sim)
