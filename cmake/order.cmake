# The folders in the order in which data flows. Each is a library that links to and includes only those before it.
# As a script (cmake -P), this file checks the includes.

cmake_policy(VERSION 3.22)

set(NDTRACE_FOLDERS
    base proto agent daemon/store daemon/clock daemon/import daemon/digest
    daemon/timeline/job daemon/timeline/matching daemon/timeline/steps daemon/timeline/mesh daemon/timeline/phases
    daemon/timeline
    daemon/analysis/breakdown daemon/analysis/what_if daemon/analysis/detectors daemon/analysis/causes
    daemon/analysis/hang daemon/analysis
    daemon/output daemon/output/page daemon/output/export daemon/output/tables
    daemon/node/jobs daemon/node/recording daemon/node/ingest daemon/node/health
    daemon/node/monitor daemon/node/history daemon/node daemon/cluster daemon/rpc
    cli)

# Fails unless `user` may use `used`. Each is a folder or file, and counts as the nearest listed folder that holds it.
function(ndtrace_check_order user used)
  foreach(side user used)
    set(folder ${${side}})
    while(folder AND NOT folder IN_LIST NDTRACE_FOLDERS)
      cmake_path(GET folder PARENT_PATH folder)
    endwhile()
    list(FIND NDTRACE_FOLDERS "${folder}" ${side}_place)
  endforeach()
  if(user MATCHES "^tests")
    return()
  elseif(user_place EQUAL -1)
    message(SEND_ERROR "${user} is in no folder that cmake/order.cmake lists.")
  elseif(used_place GREATER user_place OR (user MATCHES "^cli" AND used MATCHES "^daemon/(node|cluster|rpc)"))
    message(SEND_ERROR "${user} may not use ${used}; see cmake/order.cmake.")
  endif()
endfunction()

if(CMAKE_SCRIPT_MODE_FILE)
  cmake_path(GET CMAKE_CURRENT_LIST_DIR PARENT_PATH root)
  foreach(top base proto agent daemon cli)
    file(GLOB_RECURSE sources RELATIVE ${root} ${root}/${top}/*.h ${root}/${top}/*.cc)
    foreach(source IN LISTS sources)
      file(STRINGS ${root}/${source} includes REGEX "^#include \"(base|proto|agent|daemon|cli)/")
      list(TRANSFORM includes REPLACE "^#include \"([^\"]*)\".*" "\\1")
      foreach(included IN LISTS includes)
        ndtrace_check_order(${source} ${included})
      endforeach()
    endforeach()
  endforeach()
endif()
