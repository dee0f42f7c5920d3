#pragma once

#include <string>

#include "absl/functional/function_ref.h"
#include "daemon/analysis/diff.h"
#include "daemon/analysis/report.h"

namespace ndtrace {

using TextSink = absl::FunctionRef<void(std::string_view)>;

struct TextOptions {
  bool full = true;  // Otherwise only the overview.
  bool colour = false;
  size_t columns = 0;   // Of the terminal. With 0, no line is wrapped.
  std::string capture;  // As the commands at the end of an overview name it.
};
std::string RenderText(const Timeline& timeline, const Report& report, const TextOptions& options = {});
// `capture`, if not empty, is added under that key.
void WriteJson(const Timeline& timeline, const Report& report, const std::string& capture, TextSink write);
std::string RenderJson(const Timeline& timeline, const Report& report, const std::string& capture);

std::string RenderText(const Diff& diff);
std::string RenderJson(const Diff& diff);

}  // namespace ndtrace
