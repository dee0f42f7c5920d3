foreach(stage store clock import digest timeline analysis analysis/hang output output/export output/tables peer server)
  add_subdirectory(${stage})
endforeach()
