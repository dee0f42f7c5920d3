foreach(stage clock store timeline analysis output output/export import peer server)
  add_subdirectory(${stage})
endforeach()
