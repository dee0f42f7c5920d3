foreach(stage store clock digest timeline analysis output output/export import peer server)
  add_subdirectory(${stage})
endforeach()
