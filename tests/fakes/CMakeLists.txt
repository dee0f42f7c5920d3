# Stand-ins for NVIDIA's libraries under their real names, and a scriptable job that uses them. They are kept out of
# lib/, and share the system's C++ library as the real ones' host would.
set_directory_properties(PROPERTIES LINK_OPTIONS "")
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/fakes)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/fakes)
set(CMAKE_CXX_VISIBILITY_PRESET default)
set(CMAKE_UNITY_BUILD OFF)
add_compile_options(-O1)

function(fake_library name soversion)
  add_library(fake_${name} SHARED ${name}.cc)
  set_target_properties(fake_${name} PROPERTIES OUTPUT_NAME ${name} SOVERSION ${soversion})
  target_link_libraries(fake_${name} PUBLIC ext::cuda_headers Threads::Threads ${CMAKE_DL_LIBS} ${ARGN})
endfunction()

fake_library(cuda 1)
fake_library(cupti 13 fake_cuda)
fake_library(nccl 2 fake_cuda)
fake_library(drift 1)

add_executable(fake_job job.cc)
target_link_libraries(fake_job PRIVATE fake_nccl)
add_dependencies(fake_job fake_cupti fake_drift)
