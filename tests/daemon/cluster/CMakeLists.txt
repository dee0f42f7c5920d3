ndtrace_test(daemon/cluster ndtrace_cluster)
