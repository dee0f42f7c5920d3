ndtrace_test(daemon/peer ndtrace_peer)
