foreach(part jobs recording ingest health monitor)
  add_subdirectory(${part})
endforeach()
ndtrace_library(ndtrace_node ndtrace_ingest ndtrace_monitor ndtrace_output)
