foreach(part jobs recording ingest health monitor history)
  add_subdirectory(${part})
endforeach()
ndtrace_library(ndtrace_node ndtrace_ingest ndtrace_history)
