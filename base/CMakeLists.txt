ndtrace_library(ndtrace_base ext::abseil)
