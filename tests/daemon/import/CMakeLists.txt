ndtrace_test(daemon/import ndtrace_import)
