ndtrace_library(agent_core ndtrace_proto ext::cuda_headers ${CMAKE_DL_LIBS})
