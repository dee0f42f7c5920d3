#include "daemon/output/html_page.h"

namespace ndtrace {

std::string PageWithData(std::string_view json) {
  constexpr std::string_view kPage =
#include "page.inc"
      ;
  constexpr std::string_view kMark = "{{data}}";
  const size_t mark = kPage.find(kMark);
  std::string page(kPage.substr(0, mark));
  // In JSON a '<' can only be in a string. Without one, no text can end the script element or open a comment.
  for (const char c : json) {
    if (c == '<') {
      page += "\\u003c";
    } else {
      page += c;
    }
  }
  page += kPage.substr(mark + kMark.size());
  return page;
}

}  // namespace ndtrace
