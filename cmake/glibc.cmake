# Links everything that is defined after this against glibc 2.28, so that it loads on systems older than the one that
# builds it. The compiler, its headers and the archives stay the system's; base/glibc supplies what they miss in 2.28.
# Sets NDTRACE_NEEDED_GLIBC, for the packages.

set(NDTRACE_OLD_GLIBC ${NDTRACE_TARGET_DEPS}/glibc-2.28)
if(NDTRACE_SANITIZER OR NOT EXISTS ${NDTRACE_OLD_GLIBC}/stamp)
  execute_process(COMMAND getconf GNU_LIBC_VERSION OUTPUT_VARIABLE own_glibc)
  string(REGEX MATCH "[0-9]+\\.[0-9]+" NDTRACE_NEEDED_GLIBC "${own_glibc}")
  if(NOT NDTRACE_SANITIZER)
    message(WARNING "${NDTRACE_TARGET_DEPS} holds no glibc 2.28, so the binaries will need glibc ${NDTRACE_NEEDED_GLIBC}, "
                    "also inside a job's container. With micromamba installed, ${install_deps} adds it.")
  endif()
  return()
endif()

set(NDTRACE_NEEDED_GLIBC 2.28)
add_subdirectory(base/glibc)
link_libraries(ndtrace_glibc)
# The static C++ library and libgcc come last on the linker's command line, too late to draw from an archive.
add_link_options(LINKER:--undefined=_dl_find_object)
