ndtrace_library(ndtrace_import ndtrace_store ext::simdjson ext::sqlite ext::zlib)

# Each subfolder holds one format.
file(GLOB formats CONFIGURE_DEPENDS */*.cc)
target_sources(ndtrace_import PRIVATE ${formats})
