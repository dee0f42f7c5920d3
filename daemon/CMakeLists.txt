foreach(stage store clock digest timeline analysis analysis/hang output output/export output/tables import peer server)
  add_subdirectory(${stage})
endforeach()
