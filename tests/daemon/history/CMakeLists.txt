ndtrace_test(daemon/history ndtrace_cluster ndtrace_sim)
