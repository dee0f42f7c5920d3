ndtrace_library(ndtrace_output ndtrace_analysis ndtrace_hang)

# The page, with its style and scripts, becomes one string literal for html_page.cc.
file(READ page/page.css style)
foreach(name common summary heat_map breakdown rows painter timeline main)
  file(READ page/${name}.js text)
  string(APPEND script "${text}\n")
endforeach()
file(READ page/page.html page)
string(CONFIGURE "${page}" page @ONLY)
file(CONFIGURE OUTPUT page.inc CONTENT "R\"page(@page@)page\"" @ONLY)
file(GLOB assets page/*)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${assets})
target_include_directories(ndtrace_output PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
