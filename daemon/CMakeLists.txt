foreach(stage store clock import digest timeline analysis/breakdown analysis/what_if analysis/detectors analysis/causes
              analysis/hang analysis output output/page output/export output/tables node cluster rpc)
  add_subdirectory(${stage})
endforeach()
