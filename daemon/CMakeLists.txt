foreach(stage store clock import digest timeline analysis/breakdown analysis/detectors analysis/what_if analysis/hang
              analysis output output/page output/export output/tables peer server)
  add_subdirectory(${stage})
endforeach()
