# ndtrace_library(NAME DEPS...) makes one static library of the current folder's .cc files, main.cc aside.
function(ndtrace_library name)
  file(GLOB sources CONFIGURE_DEPENDS *.cc)
  list(FILTER sources EXCLUDE REGEX "/main\\.cc$")
  add_library(${name} STATIC ${sources})
  target_link_libraries(${name} PUBLIC ${ARGN})
endfunction()
