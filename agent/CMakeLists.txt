foreach(part core stacks cupti nccl nvtx uplink)
  add_subdirectory(${part})
endforeach()

# The job may hold its own protobuf, gRPC and abseil, so ours are linked in and hidden. `nodelete` keeps the library
# mapped when NCCL closes its plugin. isolation.cc explains the wrapped symbols.
add_library(agent SHARED agent.cc entry_points.cc isolation.cc)
target_link_libraries(agent PRIVATE agent_cupti agent_nccl agent_nvtx agent_uplink)
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set_target_properties(agent PROPERTIES LINK_DEPENDS ${exports})
target_link_options(agent PRIVATE LINKER:--version-script=${exports} LINKER:-z,nodelete LINKER:-z,defs LINKER:-z,now)
# Left weak, it would be bound to the job's C++ library.
target_link_options(agent PRIVATE LINKER:--undefined=__cxa_pure_virtual)
foreach(symbol abort getenv secure_getenv __cxa_atexit gpr_cpu_num_cores gpr_cpu_current_cpu)
  target_link_options(agent PRIVATE LINKER:--wrap=${symbol})
endforeach()
