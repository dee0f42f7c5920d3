#pragma once

#include <csignal>
#include <filesystem>
#include <functional>
#include <string>

#include "daemon/rpc/server.h"

namespace ndtrace {

// Tells systemd that the daemon is ready, and returns when one of the blocked `stop_signals` comes. Meanwhile it feeds
// systemd's watchdog, but only while the server ticks, takes agents and answers a call on its control socket.
// Without NOTIFY_SOCKET it only waits.
void ServeUntilSignal(const Server& server, const std::filesystem::path& runtime_dir, const sigset_t& stop_signals,
                      const std::function<void(const std::string&)>& log);

}  // namespace ndtrace
