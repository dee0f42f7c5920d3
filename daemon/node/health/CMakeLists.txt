ndtrace_library(ndtrace_health ndtrace_recording ext::nvml_header ${CMAKE_DL_LIBS})
# CUDA 13 deprecates some functions of NVML whose successors older drivers lack.
target_compile_options(ndtrace_health PRIVATE -Wno-deprecated-declarations)
