#pragma once

#include <string>

#include "absl/functional/function_ref.h"
#include "daemon/analysis/diff.h"
#include "daemon/analysis/report.h"

namespace ndtrace {

using TextSink = absl::FunctionRef<void(std::string_view)>;

std::string RenderText(const Timeline& timeline, const Report& report);
// `capture`, if not empty, is added under that key.
void WriteJson(const Timeline& timeline, const Report& report, const std::string& capture, TextSink write);
std::string RenderJson(const Timeline& timeline, const Report& report, const std::string& capture);

std::string RenderText(const Diff& diff);
std::string RenderJson(const Diff& diff);

}  // namespace ndtrace
