ndtrace_library(ndtrace_page ndtrace_output)

# The page, with its style and scripts, becomes one string literal for html.cc.
file(READ page.css style)
foreach(name common view capture summary steps heat_map breakdown painter details timeline diff main)
  file(READ ${name}.js text)
  string(APPEND script "${text}\n")
endforeach()
file(READ page.html page)
string(CONFIGURE "${page}" page @ONLY)
file(CONFIGURE OUTPUT page.inc CONTENT "R\"page(@page@)page\"" @ONLY)
file(GLOB assets *.css *.html *.js)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${assets})
target_include_directories(ndtrace_page PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
