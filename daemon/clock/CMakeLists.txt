ndtrace_library(ndtrace_clock ndtrace_proto ext::crypto)
