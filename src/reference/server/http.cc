#include "reference/server/http.h"

#include <sys/resource.h>

#include <algorithm>
#include <csignal>
#include <deque>
#include <sstream>

#include <boost/asio/io_context.hpp>
#include <boost/asio/signal_set.hpp>

#include "core/log.h"
#include "core/text.h"
#include "reference/server/http_connection.h"

namespace kvlane::server {
namespace {

constexpr std::size_t kMaxConnections = 4096;
// Beyond those, connections that only wait for the client to read its refusal.
constexpr std::size_t kMaxRefused = 32;

// Half of the descriptors are left to the agents and to the files of an update.
std::size_t make_room_for_connections() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  const rlimit raised{limit.rlim_max, limit.rlim_max};
  if (setrlimit(RLIMIT_NOFILE, &raised) == 0) limit = raised;
  const std::size_t most = std::min<std::size_t>(kMaxConnections, limit.rlim_cur / 2);
  if (most < kMaxConnections) {
    log(LogLevel::warning,
        "the limit of {} descriptors lets the server hold {} connections; for {}, raise "
        "`ulimit -Hn` to {}",
        limit.rlim_cur, most, kMaxConnections, 2 * kMaxConnections);
  }
  return most;
}

Error cannot_listen(const HttpServer::Options& options, AsioError error) {
  return fail(ErrorKind::io, "can't serve HTTP on {}, port {}: {}", printable(options.host),
              options.port, error.message());
}

class BeastServer final : public HttpServer {
 public:
  // Throws boost::system::system_error.
  explicit BeastServer(Options options) : options_(std::move(options)) {
    const auto found = Tcp::resolver(io_).resolve(options_.host, std::to_string(options_.port),
                                                  Tcp::resolver::numeric_service);
    const Tcp::endpoint wanted = std::ranges::min_element(found, {}, [](const auto& entry) {
                                   return entry.endpoint().address().is_v6();
                                 })->endpoint();
    acceptor_.open(wanted.protocol());
    acceptor_.set_option(Tcp::acceptor::reuse_address(true));
    acceptor_.bind(wanted);
    local_ = acceptor_.local_endpoint();
  }

  [[nodiscard]] std::string url() const override {
    return (std::ostringstream() << "http://" << local_).str();
  }
  [[nodiscard]] bool on_loopback() const override { return local_.address().is_loopback(); }

  Result<> run(Events events, const std::function<void()>& on_ready) override {
    events_ = std::move(events);
    AsioError error;
    acceptor_.listen(Tcp::acceptor::max_listen_connections, error);
    if (error) return cannot_listen(options_, error);
    signals_.add(SIGTERM);
    signals_.add(SIGINT);
    await_signal();
    accept();
    on_ready();
    io_.run();
    return {};
  }

  void set_alarm(std::chrono::duration<double> delay, std::function<void()> ring) override {
    alarm_.expires_after(std::chrono::ceil<std::chrono::milliseconds>(delay));
    alarm_.async_wait([ring = std::move(ring)](AsioError cancelled) {
      if (!cancelled) ring();
    });
  }

  void stop() override {
    asio::post(io_, [this] {
      AsioError ignored;
      acceptor_.close(ignored);
      signals_.cancel();
      alarm_.cancel();
      pause_.cancel();
      for (const auto& weak : connections_) {
        if (const auto connection = weak.lock(); connection && !connection->gone())
          connection->close_soon();
      }
    });
  }

 private:
  void await_signal() {
    signals_.async_wait([this](AsioError cancelled, int /*signal*/) {
      if (cancelled || !acceptor_.is_open()) return;
      events_.on_signal();
      await_signal();
    });
  }

  void accept() {
    if (!acceptor_.is_open()) return;
    acceptor_.async_accept([this](AsioError error, Tcp::socket socket) {
      if (!acceptor_.is_open()) return;
      if (error) {  // Without descriptors it would fail again at once, and spin.
        warn("can't accept a connection: " + error.message());
        close_longest_idle();
        pause_.expires_after(std::chrono::milliseconds(50));
        return pause_.async_wait([this](AsioError /*cancelled*/) { accept(); });
      }
      admit(std::make_shared<HttpConnection>(std::move(socket), options_, events_));
      accept();
    });
  }

  void admit(const std::shared_ptr<HttpConnection>& connection) {
    std::erase_if(connections_, [](const auto& weak) {
      const auto held = weak.lock();
      return !held || held->gone();
    });
    if (connections_.size() >= most_connections_) {
      const std::string full =
          fmt::format("the server has its limit of {} connections", most_connections_);
      warn(full + ", so it closes idle ones, or else refuses new ones");
      if (!close_longest_idle()) return refuse(connection, full);
    }
    connections_.push_back(connection);
    connection->await_request();
  }

  void refuse(const std::shared_ptr<HttpConnection>& connection, const std::string& why) {
    connection->refuse(503, why);
    refused_.push_back(connection);
    if (refused_.size() <= kMaxRefused) return;
    if (const auto oldest = refused_.front().lock()) oldest->close();
    refused_.pop_front();
  }

  // Returns whether there was one.
  bool close_longest_idle() {
    std::shared_ptr<HttpConnection> longest;
    for (const auto& weak : connections_) {
      const auto connection = weak.lock();
      const auto since = connection ? connection->idle_since() : std::nullopt;
      if (since && (!longest || since < longest->idle_since()) && !connection->has_unread_input())
        longest = connection;
    }
    if (longest) longest->close();
    return longest != nullptr;
  }

  // Any client can cause these, so there is at most one in ten seconds.
  void warn(const std::string& text) {
    if (Clock::now() < quiet_until_) return;
    quiet_until_ = Clock::now() + std::chrono::seconds(10);
    queue_log(LogLevel::warning, "{}", text);
  }

  Options options_;
  std::size_t most_connections_ = make_room_for_connections();
  Events events_;
  asio::io_context io_{1};
  Tcp::acceptor acceptor_{io_};
  Tcp::endpoint local_;
  asio::signal_set signals_{io_};
  asio::steady_timer alarm_{io_};
  asio::steady_timer pause_{io_};
  std::vector<std::weak_ptr<HttpConnection>> connections_;
  std::deque<std::weak_ptr<HttpConnection>> refused_;
  Clock::time_point quiet_until_;
};

}  // namespace

Result<std::unique_ptr<HttpServer>> HttpServer::bind(const Options& options) {
  try {
    return std::make_unique<BeastServer>(options);
  } catch (const boost::system::system_error& error) {
    return cannot_listen(options, error.code());
  }
}

}  // namespace kvlane::server
