ndtrace_library(ndtrace_doctor ndtrace_proto ext::cuda_headers ${CMAKE_DL_LIBS})
# The agent's own search for CUPTI, so that `doctor` finds what a job would.
foreach(source cupti/api.cc core/driver.cc core/libraries.cc core/loaded_object.cc)
  target_sources(ndtrace_doctor PRIVATE ${PROJECT_SOURCE_DIR}/agent/${source})
endforeach()
