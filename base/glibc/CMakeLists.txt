add_library(ndtrace_glibc STATIC newer_symbols.cc)
# glibc 2.28 keeps these outside libc. They are named outright, as the C++ library needs them and is linked after them.
target_link_libraries(ndtrace_glibc INTERFACE -Wl,--push-state,--no-as-needed,-lpthread,-ldl,-lrt,--pop-state)
target_link_options(ndtrace_glibc INTERFACE --sysroot=${NDTRACE_OLD_GLIBC} -B${NDTRACE_OLD_GLIBC}/usr/lib64)
target_link_options(ndtrace_glibc INTERFACE
                    LINKER:--error-handling-script=${PROJECT_SOURCE_DIR}/cmake/explain-undefined-symbol.sh)
