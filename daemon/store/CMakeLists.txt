ndtrace_library(ndtrace_store ndtrace_proto ndtrace_clock ext::zstd ZLIB::ZLIB)
