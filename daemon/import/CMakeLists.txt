ndtrace_library(ndtrace_import ndtrace_store ext::archive ext::simdjson ext::sqlite ext::zlib)

# Each subfolder but files and json holds one format.
file(GLOB formats CONFIGURE_DEPENDS */*.cc)
target_sources(ndtrace_import PRIVATE ${formats})
