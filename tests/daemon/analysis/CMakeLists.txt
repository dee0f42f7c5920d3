ndtrace_test(daemon/analysis ndtrace_sim ndtrace_page ndtrace_hang)
