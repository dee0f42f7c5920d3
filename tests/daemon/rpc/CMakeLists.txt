ndtrace_test(daemon/rpc ndtrace_rpc ndtrace_cli)
