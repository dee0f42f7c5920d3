ndtrace_library(ndtrace_import ndtrace_timeline ext::simdjson ZLIB::ZLIB)
