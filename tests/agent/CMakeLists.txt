ndtrace_test(agent agent_core)
