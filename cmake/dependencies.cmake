# Everything but glibc is linked statically. The packages' own CMake files would bring in shared libraries, so
# the archives are named here. deploy/install-deps.sh provides them. A new library takes a line here, its Debian package
# in that script's `libraries`, and a row in THIRD-PARTY.md.

set(default_deps ${PROJECT_SOURCE_DIR}/.deps)
if(DEFINED ENV{NDTRACE_DEPS})
  set(default_deps $ENV{NDTRACE_DEPS})
endif()
set(NDTRACE_DEPS ${default_deps} CACHE PATH "Where deploy/install-deps.sh put its libraries")
# Those that are built for the target's processor.
set(NDTRACE_TARGET_DEPS ${NDTRACE_DEPS})
set(install_deps deploy/install-deps.sh)
if(CMAKE_CROSSCOMPILING)
  string(APPEND NDTRACE_TARGET_DEPS /${CMAKE_SYSTEM_PROCESSOR})
  string(APPEND install_deps " --cross ${CMAKE_SYSTEM_PROCESSOR}")
  set(debian ${NDTRACE_TARGET_DEPS}/debian/usr)
  list(PREPEND CMAKE_PREFIX_PATH ${debian})
  include_directories(SYSTEM ${debian}/include ${debian}/include/${CMAKE_LIBRARY_ARCHITECTURE})
endif()
if(NOT EXISTS ${NDTRACE_TARGET_DEPS}/static/stamp)
  message(FATAL_ERROR "${NDTRACE_TARGET_DEPS} holds no static libraries. Run ${install_deps} first.")
endif()

find_package(Threads REQUIRED)
find_program(PROTOC protoc PATHS /usr/bin NO_DEFAULT_PATH REQUIRED)
find_program(GRPC_CPP_PLUGIN grpc_cpp_plugin PATHS /usr/bin NO_DEFAULT_PATH REQUIRED)

set(rebuilt ${NDTRACE_TARGET_DEPS}/static/lib)

# Defines ext::NAME from archives that may refer to each other in any order.
function(ndtrace_archives name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "ARCHIVES;DEPS")
  set(paths)
  foreach(archive IN LISTS arg_ARCHIVES)
    find_library(ARCHIVE_${archive} lib${archive}.a PATHS ${rebuilt} NO_DEFAULT_PATH)
    find_library(ARCHIVE_${archive} lib${archive}.a REQUIRED)
    list(APPEND paths ${ARCHIVE_${archive}})
  endforeach()
  list(JOIN paths "," group)
  add_library(ext::${name} INTERFACE IMPORTED)
  target_link_libraries(ext::${name} INTERFACE "-Wl,--start-group,${group},--end-group" ${arg_DEPS})
endfunction()

file(GLOB abseil RELATIVE ${rebuilt} ${rebuilt}/libabsl_*.a)
list(TRANSFORM abseil REPLACE "^lib(.*)\\.a$" "\\1")
ndtrace_archives(abseil ARCHIVES ${abseil} DEPS Threads::Threads)
ndtrace_archives(protobuf ARCHIVES protobuf-lite)
ndtrace_archives(zlib ARCHIVES z)
ndtrace_archives(zstd ARCHIVES zstd)
# Debian 13's OpenSSL is built with both kinds of compression.
ndtrace_archives(crypto ARCHIVES crypto DEPS ext::zlib ext::zstd ${CMAKE_DL_LIBS})
ndtrace_archives(archive ARCHIVES archive bz2 lzma DEPS ext::zlib ext::zstd Threads::Threads)
ndtrace_archives(simdjson ARCHIVES simdjson)
ndtrace_archives(sqlite ARCHIVES sqlite3 DEPS Threads::Threads ${CMAKE_DL_LIBS})
ndtrace_archives(grpc_unsecure ARCHIVES grpc++_unsecure grpc_unsecure gpr upb address_sorting cares ${abseil}
                 DEPS ext::protobuf ext::zlib)
ndtrace_archives(grpc ARCHIVES grpc++ grpc gpr upb address_sorting cares re2 ssl crypto ${abseil}
                 DEPS ext::protobuf ext::zlib ext::zstd ${CMAKE_DL_LIBS})

find_path(HTTPLIB_INCLUDE_DIR httplib.h PATHS ${NDTRACE_DEPS}/httplib NO_DEFAULT_PATH REQUIRED)
add_library(ext::httplib INTERFACE IMPORTED)
target_include_directories(ext::httplib SYSTEM INTERFACE ${HTTPLIB_INCLUDE_DIR})

find_path(NVML_INCLUDE_DIR nvml.h PATHS ${NDTRACE_DEPS}/nvml NO_DEFAULT_PATH)
find_path(NVML_INCLUDE_DIR nvml.h HINTS $ENV{CUDA_HOME} /usr/local/cuda PATH_SUFFIXES include REQUIRED)
add_library(ext::nvml_header INTERFACE IMPORTED)
target_include_directories(ext::nvml_header SYSTEM INTERFACE ${NVML_INCLUDE_DIR})

file(GLOB conda_cuda ${NDTRACE_DEPS}/cuda/targets/*)
set(cuda_roots $ENV{CUDA_HOME} /usr/local/cuda ${conda_cuda})
find_path(CUPTI_INCLUDE_DIR cupti.h HINTS ${cuda_roots} PATH_SUFFIXES include extras/CUPTI/include REQUIRED)
find_path(CUDA_INCLUDE_DIR cuda.h HINTS ${CUPTI_INCLUDE_DIR} ${cuda_roots} PATH_SUFFIXES include REQUIRED)
add_library(ext::cuda_headers INTERFACE IMPORTED)
target_include_directories(ext::cuda_headers SYSTEM INTERFACE ${CUPTI_INCLUDE_DIR} ${CUDA_INCLUDE_DIR})
