#include "server/http.h"

#include <algorithm>
#include <csignal>

#include <boost/asio/io_context.hpp>
#include <boost/asio/signal_set.hpp>

#include "core/text.h"
#include "server/http_connection.h"

namespace kvlane::server {
namespace {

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
        pause_.expires_after(std::chrono::milliseconds(50));
        return pause_.async_wait([this](AsioError /*cancelled*/) { accept(); });
      }
      std::erase_if(connections_, [](const auto& weak) { return weak.expired(); });
      const auto connection =
          std::make_shared<HttpConnection>(std::move(socket), options_, events_);
      connections_.push_back(connection);
      if (connections_.size() > kMaxConnections) {
        connection->refuse(
            503, fmt::format("the server has its limit of {} connections", kMaxConnections));
      } else {
        connection->start();
      }
      accept();
    });
  }

  Options options_;
  Events events_;
  asio::io_context io_{1};
  Tcp::acceptor acceptor_{io_};
  Tcp::endpoint local_;
  asio::signal_set signals_{io_};
  asio::steady_timer alarm_{io_};
  asio::steady_timer pause_{io_};
  std::vector<std::weak_ptr<HttpConnection>> connections_;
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
