#pragma once

// What ndtrace-cli, which has checked the user's options, asks of ndtrace-sql.

#include <array>
#include <filesystem>
#include <string>

namespace ndtrace {

// A field that is empty is not set.
struct TablesRequest {
  std::string version = NDTRACE_VERSION;
  std::string command;  // "sql" or "export".
  std::string capture;
  std::string mesh;
  std::string attempt;
  std::string ignore_ranges;
  std::string raw_clocks;
  std::string json;

  std::string query;
  std::string ranks;
  std::string csv;

  std::string output;
  std::string host;
  std::string fetched;  // A temporary capture with segments that `capture` lacks.
};

// The program's arguments, in order.
inline constexpr std::array kTablesArguments = {
    &TablesRequest::version,    &TablesRequest::command, &TablesRequest::capture,
    &TablesRequest::mesh,       &TablesRequest::attempt, &TablesRequest::ignore_ranges,
    &TablesRequest::raw_clocks, &TablesRequest::json,    &TablesRequest::query,
    &TablesRequest::ranks,      &TablesRequest::output,  &TablesRequest::host,
    &TablesRequest::fetched,    &TablesRequest::csv};

inline constexpr char kFetchedPrefix[] = "ndtrace-fetched-";

// Whichever of the two programs handles the request last calls this.
inline void RemoveFetched(const TablesRequest& request) {
  const std::filesystem::path folder = request.fetched;
  std::error_code ignored;
  if (folder.filename().string().starts_with(kFetchedPrefix)) std::filesystem::remove_all(folder, ignored);
}

}  // namespace ndtrace
