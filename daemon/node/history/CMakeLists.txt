ndtrace_library(ndtrace_history ndtrace_monitor ndtrace_output ext::sqlite)
