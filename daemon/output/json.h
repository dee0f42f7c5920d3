#pragma once

// The parts of the JSON report that the page builds its data from.

#include <nlohmann/json_fwd.hpp>

#include "daemon/analysis/diff.h"
#include "daemon/analysis/report.h"

namespace ndtrace {

using Json = nlohmann::ordered_json;

// The lists that grow with the job, `bandwidth` and `ranks`, are left empty.
Json ReportJson(const Timeline& timeline, const Report& report, const std::string& capture);
Json LinkJson(const Timeline& timeline, const Link& link);
Json RankJson(const Timeline& timeline, const Report& report, size_t index);
Json DiffJson(const Diff& diff);
Json RangeJson(const std::string& name, const RangeTotal& total);

}  // namespace ndtrace
