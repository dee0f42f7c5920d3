ndtrace_test(base ndtrace_base)
