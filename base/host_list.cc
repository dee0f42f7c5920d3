#include "base/host_list.h"

#include <arpa/inet.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <fstream>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/status.h"

namespace ndtrace {
namespace {

constexpr size_t kMaxHostNameBytes = 253;
constexpr size_t kMaxHostFileBytes = size_t{16} << 20;
constexpr uint32_t kLowestPort = 1024;

bool IsDigits(const std::string& text) { return !text.empty() && std::ranges::all_of(text, absl::ascii_isdigit); }

bool IsIpv6(const std::string& text) {
  in6_addr ignored{};
  return inet_pton(AF_INET6, text.c_str(), &ignored) == 1;
}

absl::Status BadHost(const std::string& text, const char* why) {
  return absl::InvalidArgumentError(absl::StrCat("'", text.substr(0, 80), "' ", why));
}

absl::Status TooManyHosts() { return absl::InvalidArgumentError(absl::StrCat("more than ", kMaxHosts, " hosts")); }

// Splits at blanks, commas and semicolons outside brackets. Blanks around "=" do not split.
std::vector<std::string> SplitHostWords(const std::string& line) {
  std::vector<std::string> words;
  bool bracketed = false, split = true;
  for (const char c : line) {
    if (c == '[' || c == ']') bracketed = c == '[';
    if (absl::ascii_isspace(c) || c == '"' || (!bracketed && (c == ',' || c == ';'))) {
      split |= !bracketed;
      continue;
    }
    if (words.empty() || (split && c != '=' && !words.back().ends_with('='))) words.emplace_back();
    words.back() += c;
    split = false;
  }
  return words;
}

// "08-10,12" gives 08, 09, 10 and 12.
absl::StatusOr<std::vector<std::string>> ExpandNumbers(const std::string& list, const std::string& word) {
  std::vector<std::string> numbers;
  for (const absl::string_view item : absl::StrSplit(list, ',')) {
    const std::vector<std::string> ends = absl::StrSplit(item, absl::MaxSplits('-', 1));
    uint64_t first = 0, last = 0;
    if (!IsDigits(ends.front()) || !IsDigits(ends.back()) || ends.front().size() > 18 ||
        !absl::SimpleAtoi(ends.front(), &first) || !absl::SimpleAtoi(ends.back(), &last) || last < first) {
      return BadHost(word, "has a bad range; write one as gpu[01-04,07]");
    }
    if (last - first >= kMaxHosts - numbers.size()) return TooManyHosts();
    for (; first <= last; ++first) numbers.push_back(absl::StrFormat("%0*d", ends.front().size(), first));
  }
  return numbers;
}

absl::StatusOr<std::vector<std::string>> ExpandRanges(const std::string& word) {
  std::vector<std::string> names = {""};
  for (size_t at = 0; at < word.size();) {
    const size_t open = word.find('[', at), close = word.find(']', open);
    if (open != std::string::npos && close == std::string::npos) return BadHost(word, "lacks a ]");
    std::vector<std::string> endings = {word.substr(at, open - at)};
    if (open == at) {
      const std::string inside = word.substr(open + 1, close - open - 1);
      NDT_ASSIGN_OR_RETURN(endings, IsIpv6(inside) ? std::vector{"[" + inside + "]"} : ExpandNumbers(inside, word));
    }
    at = open == at ? close + 1 : open;
    if (names.size() * endings.size() > kMaxHosts) return TooManyHosts();
    if (names.back().size() + endings.back().size() > 2 * kMaxHostNameBytes) return BadHost(word, "is too long");
    for (const std::string& stem : std::exchange(names, {})) {
      for (const std::string& ending : endings) names.push_back(stem + ending);
    }
  }
  return names;
}

absl::Status AddHostLine(const std::string& line, std::set<std::string>& seen, std::vector<std::string>& hosts) {
  const std::vector<std::string> words = SplitHostWords(line.substr(0, line.find('#')));
  for (const std::string& word : words) {
    // Grid Engine writes "host slots queue processors", and LSF "host slots host slots".
    if (IsDigits(word) && &word != &words.front()) {
      if (IsDigits(words.back())) continue;
      break;
    }
    // Settings follow a host as "slots=8" or, for MPICH, as ":ifhn=name".
    const size_t equals = word.find('='), colon = word.rfind(':', equals);
    if (equals != std::string::npos && colon == std::string::npos && &word != &words.front()) continue;
    std::string name = equals == std::string::npos ? word : word.substr(0, colon);
    name.erase(0, name.find('@') + 1);
    NDT_ASSIGN_OR_RETURN(const std::vector<std::string> expanded, ExpandRanges(name));
    for (const std::string& each : expanded) {
      NDT_ASSIGN_OR_RETURN(const HostPort host, ParseHostPort(each));
      if (seen.insert(host.ToString()).second) hosts.push_back(host.ToString());
    }
    if (hosts.size() > kMaxHosts) return TooManyHosts();
  }
  return absl::OkStatus();
}

}  // namespace

std::string HostPort::ToString() const {
  if (port == 0) return host;
  return host.find(':') == std::string::npos ? absl::StrCat(host, ":", port) : absl::StrCat("[", host, "]:", port);
}

absl::StatusOr<HostPort> ParseHostPort(const std::string& text) {
  HostPort result{absl::AsciiStrToLower(text)};
  std::string& host = result.host;
  if (IsIpv6(host)) return result;
  if (const size_t colon = host.rfind(':'); colon != std::string::npos && !host.ends_with(']')) {
    uint32_t number = 0;
    if (!absl::SimpleAtoi(host.substr(colon + 1), &number) || number > UINT16_MAX) {
      return BadHost(text, "has a bad port; write host, or host:port with a port from 1024 to 65535");
    }
    result.port = number < kLowestPort ? 0 : number;
    host.resize(colon);
  }
  if (host.starts_with('[') && host.ends_with(']') && IsIpv6(host.substr(1, host.size() - 2))) {
    return HostPort{host.substr(1, host.size() - 2), result.port};
  }
  const auto fits = [](char c) { return absl::ascii_isalnum(c) || c == '.' || c == '-' || c == '_'; };
  // The resolver would take a bare number for an address.
  if (host.empty() || host.size() > kMaxHostNameBytes || !absl::ascii_isalnum(host.front()) || IsDigits(host) ||
      !std::ranges::all_of(host, fits)) {
    return BadHost(text, "is no host name or address");
  }
  return result;
}

absl::StatusOr<std::vector<std::string>> ParseHostList(const std::string& text) {
  if (text.find('\0') != std::string::npos) {
    return absl::InvalidArgumentError("it is not UTF-8 text; if it is UTF-16, save it again as UTF-8");
  }
  std::set<std::string> seen;
  std::vector<std::string> hosts;
  const std::vector<std::string> lines = absl::StrSplit(
      absl::StripPrefix(text, "\xef\xbb\xbf"), absl::ByChar(text.find('\n') == std::string::npos ? '\r' : '\n'));
  for (size_t i = 0; i < lines.size(); ++i) {
    const absl::Status status = AddHostLine(lines[i], seen, hosts);
    if (status.ok()) continue;
    return lines.size() == 1 ? status
                             : absl::InvalidArgumentError(absl::StrCat("line ", i + 1, ": ", status.message()));
  }
  if (hosts.empty()) return absl::InvalidArgumentError("it names no host");
  return hosts;
}

absl::StatusOr<std::vector<std::string>> ReadHosts(const std::string& argument) {
  std::error_code error;
  if (argument.find('/') == std::string::npos && !std::filesystem::is_regular_file(argument, error)) {
    return ParseHostList(argument);
  }
  std::ifstream file(argument, std::ios::binary);
  std::string text(kMaxHostFileBytes, '\0');
  if (file) file.read(text.data(), text.size());
  if (file) return absl::InvalidArgumentError(absl::StrCat(argument, " is too large for a host file"));
  if (!file.eof()) return absl::ErrnoToStatus(errno, absl::StrCat("cannot read the host file ", argument));
  text.resize(file.gcount());
  absl::StatusOr<std::vector<std::string>> hosts = ParseHostList(text);
  if (hosts.ok()) return hosts;
  return absl::InvalidArgumentError(absl::StrCat("the host file ", argument, ": ", hosts.status().message()));
}

}  // namespace ndtrace
