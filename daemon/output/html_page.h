#pragma once

#include <string>
#include <string_view>

namespace ndtrace {

// The files in page/ as one document, with `json` as its data.
std::string PageWithData(std::string_view json);

}  // namespace ndtrace
