// cpp-httplib binds the port and speaks HTTP. Its own accept loop is not used: that reads requests of any size, and
// lets a few idle clients take all its threads.

#include "daemon/rpc/metrics_server.h"

#define CPPHTTPLIB_USE_POLL
#define CPPHTTPLIB_LISTEN_BACKLOG SOMAXCONN
#include <httplib.h>

#include "absl/synchronization/mutex.h"
#include "base/clock.h"
#include "base/fd.h"

namespace ndtrace {
namespace {

constexpr size_t kMaxConnections = 64;
constexpr size_t kMaxRequestBytes = 8192;
constexpr int64_t kConnectionDeadlineNs = 10 * kSecond;
constexpr int64_t kCacheNs = 250 * kMillisecond;
// Connections are accepted no faster than this, so that a flood cannot take a core.
constexpr std::chrono::milliseconds kAcceptPause(1);
constexpr char kContentType[] = "text/plain; version=0.0.4; charset=utf-8";

// One client's socket, which fails once the request is too long or the time is up.
struct Connection final : httplib::Stream {
  explicit Connection(Fd socket) : fd(std::move(socket)) {}
  ~Connection() override {
    shutdown(fd.get(), SHUT_RDWR);
    if (thread.joinable()) thread.join();
  }

  bool Await(int16_t event) const {
    const int64_t left_ms = (deadline_ns - MonotonicNs()) / kMillisecond;
    pollfd source{fd.get(), event};
    return left_ms > 0 && poll(&source, 1, left_ms) > 0;
  }
  bool is_readable() const override { return Await(POLLIN); }
  bool is_writable() const override { return Await(POLLOUT); }
  ssize_t read(char* bytes, size_t size) override {
    if (taken == request.size() && taken < kMaxRequestBytes && is_readable()) {
      request.resize(kMaxRequestBytes);
      request.resize(taken + std::max<ssize_t>(0, recv(fd.get(), &request[taken], kMaxRequestBytes - taken, 0)));
    }
    size = request.copy(bytes, size, taken);
    taken += size;
    return size > 0 ? static_cast<ssize_t>(size) : -1;
  }
  ssize_t write(const char* bytes, size_t size) override {
    return is_writable() ? send(fd.get(), bytes, size, MSG_NOSIGNAL) : -1;
  }
  void get_remote_ip_and_port(std::string& /*ip*/, int& /*port*/) const override {}
  void get_local_ip_and_port(std::string& /*ip*/, int& /*port*/) const override {}
  socket_t socket() const override { return fd.get(); }

  const Fd fd;
  const int64_t deadline_ns = MonotonicNs() + kConnectionDeadlineNs;
  std::string request;
  size_t taken = 0;
  std::atomic<bool> done = false;
  std::thread thread;
};

class HttpMetricsServer final : public MetricsServer, private httplib::Server {
 public:
  explicit HttpMetricsServer(std::function<std::string()> render) : render_(std::move(render)) {
    // The default is SO_REUSEPORT, with which two daemons would share the port.
    set_socket_options([on = 1](socket_t socket) { setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on); });
    set_pre_routing_handler([this](const httplib::Request& request, httplib::Response& response) {
      const bool found = request.method == "GET" && request.path == "/metrics";
      response.status = found ? 200 : 404;
      response.set_content(found ? CachedText() : "There is only GET /metrics.\n", kContentType);
      return HandlerResponse::Handled;
    });
  }

  ~HttpMetricsServer() override {
    const Fd listener(svr_sock_);
    stopping_ = true;
    shutdown(listener.get(), SHUT_RDWR);
    if (acceptor_.joinable()) acceptor_.join();
  }

  absl::Status Listen(const HostPort& address) {
    const int port = address.port == 0 ? bind_to_any_port(address.host, AI_NUMERICHOST)
                     : bind_to_port(address.host, address.port, AI_NUMERICHOST) ? address.port
                                                                                : -1;
    if (const int error = errno; port < 0) return absl::ErrnoToStatus(error, "cannot listen on " + address.ToString());
    address_ = {address.host, static_cast<uint16_t>(port)};
    acceptor_ = std::thread([this] { AcceptAll(); });
    return absl::OkStatus();
  }

  HostPort address() const override { return address_; }

 private:
  void AcceptAll() {
    for (std::list<Connection> open; !stopping_; std::this_thread::sleep_for(kAcceptPause)) {
      Fd socket(accept4(svr_sock_, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
      open.remove_if([](const Connection& each) { return each.done.load(); });
      if (!socket.valid()) continue;
      if (open.size() == kMaxConnections) open.pop_front();
      Connection& connection = open.emplace_back(std::move(socket));
      try {
        connection.thread = std::thread([this, &connection] { Serve(connection); });
      } catch (const std::system_error&) {
        open.pop_back();  // At the limit on threads, a scrape fails and the daemon lives.
      }
    }
  }

  // Debian 13's cpp-httplib also takes the addresses of both ends, which Debian 12's does not.
  template <class... Rest>
  void ProcessRequest(Connection& connection, Rest&&... rest) {
    if constexpr (requires { this->process_request(connection, rest...); }) {
      process_request(connection, rest...);
    } else {
      process_request(connection, /*remote_addr=*/"", 0, /*local_addr=*/"", 0, rest...);
    }
  }

  void Serve(Connection& connection) {
    bool closed = false;
    // A request for many ranges would multiply the response.
    ProcessRequest(connection, /*close_connection=*/true, closed,
                   [](httplib::Request& request) { request.ranges.clear(); });
    connection.done = true;
    shutdown(connection.socket(), SHUT_RDWR);
  }

  std::string CachedText() ABSL_LOCKS_EXCLUDED(mutex_) {
    const absl::MutexLock lock(&mutex_);
    if (MonotonicNs() < cached_until_ns_) return cached_;
    cached_ = render_();
    cached_until_ns_ = MonotonicNs() + kCacheNs;
    return cached_;
  }

  const std::function<std::string()> render_;
  HostPort address_;
  std::atomic<bool> stopping_ = false;
  absl::Mutex mutex_;  // Admits one rendering at a time. It comes before the node's locks.
  std::string cached_ ABSL_GUARDED_BY(mutex_);
  int64_t cached_until_ns_ ABSL_GUARDED_BY(mutex_) = 0;
  std::thread acceptor_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<MetricsServer>> MetricsServer::Start(const HostPort& address,
                                                                    std::function<std::string()> render) {
  auto server = std::make_unique<HttpMetricsServer>(std::move(render));
  if (absl::Status status = server->Listen(address); !status.ok()) return status;
  return server;
}

}  // namespace ndtrace
