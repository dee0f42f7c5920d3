# ndtrace-sql is the only program that needs DuckDB. Without that, the rest builds all the same.
set(duckdb ${NDTRACE_TARGET_DEPS}/duckdb-1.5)
if(NOT EXISTS ${duckdb}/include/duckdb.h)
  message(WARNING "${duckdb} holds no DuckDB, so SQL and Parquet are left out. With micromamba installed, "
                  "deploy/install-deps.sh adds it.")
  return()
endif()

file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_executable(ndtrace-sql ${sources})
target_include_directories(ndtrace-sql SYSTEM PRIVATE ${duckdb}/include)
target_link_libraries(ndtrace-sql PRIVATE ndtrace_analysis ndtrace_export ${duckdb}/lib/libduckdb.so)
# A process should have only one C++ library, so this one uses the one that comes with DuckDB. The old kind of search
# path, DT_RPATH, keeps an older one in LD_LIBRARY_PATH from being chosen in its place.
set_target_properties(ndtrace-sql PROPERTIES LINK_OPTIONS "-Wl,--gc-sections,--disable-new-dtags;-L${duckdb}/lib"
                                             INSTALL_RPATH $ORIGIN/../lib/ndtrace/duckdb)
# What was built in a container also runs outside it, where the checkout has another path.
file(RELATIVE_PATH duckdb_from_bin ${CMAKE_RUNTIME_OUTPUT_DIRECTORY} ${duckdb}/lib)
set_target_properties(ndtrace-sql PROPERTIES BUILD_RPATH $ORIGIN/${duckdb_from_bin})

install(TARGETS ndtrace-sql DESTINATION bin)
file(GLOB libraries ${duckdb}/lib/libduckdb.so ${duckdb}/lib/*.so.*)
install(FILES ${libraries} DESTINATION lib/ndtrace/duckdb)
install(DIRECTORY ${duckdb}/licences/ DESTINATION share/doc/ndtrace/third-party)
