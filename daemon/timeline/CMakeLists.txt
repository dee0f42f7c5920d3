foreach(stage job matching steps mesh phases)
  add_subdirectory(${stage})
endforeach()
ndtrace_library(ndtrace_timeline ndtrace_timeline_phases)
