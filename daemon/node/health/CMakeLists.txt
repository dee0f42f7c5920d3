ndtrace_library(ndtrace_health ndtrace_recording ${CMAKE_DL_LIBS})
