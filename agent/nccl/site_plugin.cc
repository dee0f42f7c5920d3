#include "agent/nccl/site_plugin.h"

#include <dlfcn.h>

#include <array>
#include <fstream>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "agent/core/environment.h"
#include "agent/core/libraries.h"
#include "agent/nccl/profiler_abi.h"

namespace ndtrace::nccl {
namespace {

constexpr std::string_view kSlotVariable = "NCCL_PROFILER_PLUGIN";
constexpr std::string_view kSiteVariable = "NDTRACE_NCCL_PLUGIN";

using PluginTables = std::array<const void*, kNewestInterface + 1>;  // By version.

constinit thread_local bool opening_site_plugin = false;

// NCCL takes from its files whatever the environment does not set.
std::string ConfiguredPlugin() {
  if (!Variable(kSlotVariable).empty()) return std::string(Variable(kSlotVariable));
  std::string own(Variable("NCCL_CONF_FILE"));
  if (own.empty()) own = std::string(Variable("HOME")) + "/.nccl.conf";
  const std::string assignment = std::string(kSlotVariable) + "=";
  for (const char* path : {own.c_str(), "/etc/nccl.conf"}) {
    std::ifstream file(path);
    for (std::string line; std::getline(file, line);) {
      if (line.starts_with(assignment)) return line.substr(assignment.size());
    }
  }
  return "";
}

// In NCCL's own order.
void* OpenSiteLibrary() {
  const auto open = [](const std::string& path) { return dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL); };
  const std::string name(Variable(kSiteVariable));
  if (absl::EqualsIgnoreCase(name, "STATIC_PLUGIN")) return dlopen(nullptr, RTLD_NOW);
  void* library = open(name.empty() ? "libnccl-profiler.so" : name);
  if (library == nullptr && !name.empty()) library = open("libnccl-profiler-" + name + ".so");
  if (library != nullptr) return library;
  const std::filesystem::path network = FindLoadedLibrary("libnccl-net");
  return network.empty() ? nullptr : open(network);
}

const PluginTables& SiteTables() {
  static const PluginTables tables = [] {
    PluginTables found{};
    opening_site_plugin = true;
    void* const library = OpenSiteLibrary();
    for (int version = 1; library != nullptr && version < found.size(); ++version) {
      found[version] = dlsym(library, absl::StrCat("ncclProfiler_v", version).c_str());
    }
    opening_site_plugin = false;
    return found;
  }();
  return tables;
}

}  // namespace

void TakePluginSlot(const std::string& agent) {
  const std::string site = ConfiguredPlugin();
  if (site == agent || absl::EqualsIgnoreCase(site, "none")) return;
  if (!site.empty()) SetVariable(kSiteVariable, site);
  SetVariable(kSlotVariable, agent);
}

bool HasSitePlugin() { return SiteTables() != PluginTables{}; }

bool IsOpeningSitePlugin() { return opening_site_plugin; }

const void* SitePlugin(int version) { return SiteTables()[version]; }

}  // namespace ndtrace::nccl
