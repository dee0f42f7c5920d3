ndtrace_library(ndtrace_store ndtrace_proto ext::zstd ext::zlib)
