#include "daemon/server/metrics_server.h"

#include <netdb.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <array>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "base/clock.h"

namespace ndtrace {
namespace {

constexpr size_t kMaxScrapers = 64;
constexpr size_t kMaxHttpRequestBytes = 8192;
constexpr int64_t kScrapeDeadlineNs = 10 * kSecond;
constexpr int64_t kMetricsCacheNs = 250 * kMillisecond;
// Between rounds, so that a flood cannot take a core.
constexpr int kScrapePauseMs = 2;

std::shared_ptr<const std::string> HttpResponse(const char* status, const std::string& body) {
  return std::make_shared<const std::string>(absl::StrCat(
      "HTTP/1.1 ", status, "\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\nContent-Length: ",
      body.size(), "\r\nConnection: close\r\n\r\n", body));
}

}  // namespace

absl::StatusOr<std::unique_ptr<MetricsServer>> MetricsServer::Start(HostPort address,
                                                                    std::function<std::string()> render) {
  const addrinfo hints{.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (getaddrinfo(address.host.c_str(), absl::StrCat(address.port).c_str(), &hints, &found) != 0) {
    return absl::InvalidArgumentError(absl::StrCat(address.host, " is no numeric address"));
  }
  const absl::Cleanup release = [found] { freeaddrinfo(found); };
  Fd listener(socket(found->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  const int on = 1;
  std::array<char, NI_MAXSERV> port{};
  if (!listener.valid() || setsockopt(listener.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) != 0 ||
      bind(listener.get(), found->ai_addr, found->ai_addrlen) != 0 || listen(listener.get(), SOMAXCONN) != 0 ||
      getsockname(listener.get(), found->ai_addr, &found->ai_addrlen) != 0) {
    return absl::ErrnoToStatus(errno, "cannot listen on " + address.ToString());
  }
  uint32_t number = 0;
  getnameinfo(found->ai_addr, found->ai_addrlen, nullptr, 0, port.data(), port.size(), NI_NUMERICSERV);
  if (absl::SimpleAtoi(port.data(), &number)) address.port = number;
  return std::unique_ptr<MetricsServer>(new MetricsServer(std::move(address), std::move(listener), std::move(render)));
}

MetricsServer::MetricsServer(HostPort address, Fd listener, std::function<std::string()> render)
    : address_(std::move(address)),
      listener_(std::move(listener)),
      render_(std::move(render)),
      stop_(eventfd(0, EFD_CLOEXEC)),
      thread_([this] { Run(); }) {}

MetricsServer::~MetricsServer() {
  eventfd_write(stop_.get(), 1);
  thread_.join();
}

void MetricsServer::Run() {
  for (pollfd stop{stop_.get(), POLLIN}; poll(&stop, 1, kScrapePauseMs) <= 0;) {
    std::vector<pollfd> events = {stop, {listener_.get(), POLLIN}};
    for (const Connection& each : connections_) {
      events.push_back({each.fd.get(), static_cast<int16_t>(each.response ? POLLOUT : POLLIN)});
    }
    poll(events.data(), events.size(), connections_.empty() ? -1 : 1000);
    Accept();
    for (auto it = connections_.begin(); it != connections_.end();) {
      it = MonotonicNs() < it->deadline_ns && Advance(*it) ? std::next(it) : connections_.erase(it);
    }
  }
}

void MetricsServer::Accept() {
  // Only a few in a round, so that none is pushed out before it has been read.
  for (size_t i = 0; i < kMaxScrapers / 8; ++i) {
    Fd fd(accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
    if (!fd.valid()) return;
    if (connections_.size() == kMaxScrapers) connections_.pop_front();
    connections_.push_back({std::move(fd), MonotonicNs() + kScrapeDeadlineNs});
  }
}

bool MetricsServer::Advance(Connection& connection) {
  if (!connection.response) {
    std::array<char, kMaxHttpRequestBytes> buffer{};
    const ssize_t size = read(connection.fd.get(), buffer.data(), buffer.size() - connection.request.size());
    if (size <= 0) return size < 0 && errno == EAGAIN;
    connection.request.append(buffer.data(), size);
    if (connection.request.find("\r\n\r\n") == std::string::npos) return connection.request.size() < buffer.size();
    connection.response = Respond(connection.request);
  }
  const std::string_view rest = std::string_view(*connection.response).substr(connection.sent);
  const ssize_t size = send(connection.fd.get(), rest.data(), rest.size(), MSG_NOSIGNAL);
  if (size < 0) return errno == EAGAIN;
  connection.sent += size;
  return connection.sent < connection.response->size();
}

std::shared_ptr<const std::string> MetricsServer::Respond(const std::string& request) {
  if (!request.starts_with("GET /metrics ") && !request.starts_with("GET /metrics?")) {
    return HttpResponse("404 Not Found", "There is only GET /metrics.\n");
  }
  if (MonotonicNs() >= cached_until_ns_) {
    cached_ = HttpResponse("200 OK", render_());
    cached_until_ns_ = MonotonicNs() + kMetricsCacheNs;
  }
  return cached_;
}

}  // namespace ndtrace
