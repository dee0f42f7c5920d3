ndtrace_test(daemon/store ndtrace_store)
