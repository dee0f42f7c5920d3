# ndtrace-sql is the only program that needs DuckDB. Without that, the rest builds all the same.
set(NDTRACE_DUCKDB ${NDTRACE_DEPS}/duckdb CACHE PATH "A folder with include/duckdb.h and lib/libduckdb.so")
if(NOT EXISTS ${NDTRACE_DUCKDB}/include/duckdb.h)
  message(STATUS "No DuckDB in ${NDTRACE_DUCKDB}, so ndtrace-sql is left out")
  return()
endif()
set(duckdb ${NDTRACE_DUCKDB}/lib/libduckdb.so)

file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_executable(ndtrace-sql ${sources})
target_include_directories(ndtrace-sql SYSTEM PRIVATE ${NDTRACE_DUCKDB}/include)
target_link_libraries(ndtrace-sql PRIVATE ndtrace_analysis ndtrace_export ${duckdb})
# DuckDB loads the system's C++ library, and a process should have only one.
set_target_properties(ndtrace-sql PROPERTIES LINK_OPTIONS -Wl,--gc-sections INSTALL_RPATH $ORIGIN/../lib/ndtrace)

install(TARGETS ndtrace-sql DESTINATION bin)
install(FILES ${duckdb} DESTINATION lib/ndtrace)
