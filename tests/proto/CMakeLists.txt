ndtrace_test(proto ndtrace_proto)
