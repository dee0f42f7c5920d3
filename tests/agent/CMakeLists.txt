ndtrace_test(agent agent_cupti)
