# Stand-ins for NVIDIA's libraries under their real names, and a scriptable job that uses them. They are kept out of
# lib/, and share the system's C++ library as the real ones' host would.
# That library may refer to a newer glibc than they are linked against.
set_directory_properties(PROPERTIES LINK_OPTIONS -Wl,--allow-shlib-undefined)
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
fake_library(host 1)
if(NDTRACE_SANITIZER)
  # The sanitizer calls these while it sets itself up.
  target_compile_options(fake_drift PRIVATE -fno-sanitize=all -fno-threadsafe-statics)
  target_compile_options(fake_host PRIVATE -fno-sanitize=all -fno-threadsafe-statics)
endif()
# In a folder of its own, so that only the daemons that ask for it find it.
fake_library(nvml 1 ext::nvml_header)
set_target_properties(fake_nvml PROPERTIES OUTPUT_NAME nvidia-ml
                                           LIBRARY_OUTPUT_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/nvml)
fake_library(profiler 1 fake_cupti)
foreach(interface 3 4 5)
  add_library(nccl-profiler-v${interface} MODULE site_plugin.cc)
  target_compile_definitions(nccl-profiler-v${interface} PRIVATE FAKE_INTERFACE=${interface})
  list(APPEND site_plugins nccl-profiler-v${interface})
endforeach()

add_library(fake_commands OBJECT job.cc collectives.cc)
target_link_libraries(fake_commands PRIVATE ext::cuda_headers)
add_executable(fake_job $<TARGET_OBJECTS:fake_commands>)
target_link_libraries(fake_job PRIVATE fake_nccl)
target_link_options(fake_job PRIVATE LINKER:-z,lazy)

# The same job with NCCL inside, and as a library with read-only tables that is loaded after CUDA's set-up.
add_executable(fake_static_job $<TARGET_OBJECTS:fake_commands> $<TARGET_OBJECTS:fake_nccl>)
target_link_libraries(fake_static_job PRIVATE fake_cuda)
add_library(job MODULE $<TARGET_OBJECTS:fake_commands>)
target_link_libraries(job PRIVATE fake_nccl)
target_link_options(job PRIVATE LINKER:-z,now,-z,relro)
set_target_properties(job PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/late)
add_executable(fake_late_job late_job.cc)
target_link_libraries(fake_late_job PRIVATE fake_cuda)
target_link_options(fake_late_job PRIVATE LINKER:--enable-new-dtags)
set_target_properties(fake_late_job PROPERTIES BUILD_RPATH ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/late)

add_dependencies(fake_job fake_static_job fake_late_job job fake_cupti fake_drift fake_host fake_nvml fake_profiler ${site_plugins})

# The agent and the fake CUPTI once more, in cupti12/, from the headers of CUDA 12 that tests/run.sh installs.
file(GLOB cupti12_roots ${NDTRACE_DEPS}/cupti12/targets/*)
find_path(CUPTI12_INCLUDE_DIR cupti.h PATHS ${cupti12_roots} PATH_SUFFIXES include NO_DEFAULT_PATH)
if(NOT CUPTI12_INCLUDE_DIR)
  return()
endif()
get_target_property(cupti_sources agent_cupti SOURCES)
get_target_property(agent_link_options agent LINK_OPTIONS)
add_library(agent12 SHARED ${cupti_sources} $<TARGET_OBJECTS:agent>)
target_link_libraries(agent12 PRIVATE agent_nccl agent_nvtx agent_uplink)
target_link_options(agent12 PRIVATE ${agent_link_options})
set_target_properties(agent12 PROPERTIES OUTPUT_NAME agent UNITY_BUILD ON CXX_VISIBILITY_PRESET hidden)
add_library(fake_cupti12 SHARED cupti.cc)
target_link_libraries(fake_cupti12 PRIVATE fake_cuda)
set_target_properties(fake_cupti12 PROPERTIES OUTPUT_NAME cupti SOVERSION 12)
foreach(target agent12 fake_cupti12)
  target_include_directories(${target} SYSTEM BEFORE PRIVATE ${CUPTI12_INCLUDE_DIR})
  target_compile_options(${target} PRIVATE -O0)
  set_target_properties(${target} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/cupti12
                                             EXPORT_COMPILE_COMMANDS OFF)
endforeach()
