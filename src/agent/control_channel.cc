#include "agent/control_channel.h"

#include <mutex>
#include <thread>
#include <unordered_map>
#include <utility>

#include <boost/asio/post.hpp>
#include <boost/system/system_error.hpp>
#include <boost/version.hpp>

#include "agent/connection.h"
#include "core/log.h"
#include "core/thread.h"

namespace kvlane {
namespace {

using protocol::PeerId;

Address address_of(const Tcp::endpoint& endpoint) {
  return {endpoint.address().to_string(), endpoint.port()};
}

class AsioChannel final : public ControlChannel {
 public:
  // Throws boost::system::system_error.
  explicit AsioChannel(const Address& address) {
    const auto found = Tcp::resolver(io_).resolve(address.host, std::to_string(address.port),
                                                  Tcp::resolver::numeric_service);
    // Of a name's addresses, IPv4 is the likelier to be reachable.
    const auto v4 = std::ranges::find_if(
        found, [](const auto& entry) { return entry.endpoint().address().is_v4(); });
    acceptor_ = Tcp::acceptor(io_, (v4 == found.end() ? found.begin() : v4)->endpoint());
    close_on_exec(acceptor_.native_handle());
    const Tcp::endpoint local = acceptor_.local_endpoint();
    bound_ = {address_of(local), local.address().is_loopback(), local.address().is_unspecified()};
  }

  [[nodiscard]] const Bound& bound() const override { return bound_; }

  Result<> start(Events events) override {
    events_ = std::move(events);
    accept();
    KVLANE_ASSIGN(thread_, start_thread("kvlane-control", [this] { io_.run(); }));
    return {};
  }

  void dial(PeerId peer, std::string address) override {
    post([this, peer, address = std::move(address)] { add(peer).dial(address, bound_.loopback); });
  }

  void send(PeerId peer, protocol::Message message) override {
    post([this, peer, message = std::move(message)] {
      const auto found = connections_.find(peer);
      if (found != connections_.end()) found->second->send(message);
    });
  }

  void hang_up(PeerId peer) override {
    post([this, peer] {
      if (const auto entry = connections_.extract(peer)) entry.mapped()->hang_up();
    });
  }

  void set_timer(protocol::Time time) override {
    post([this, time] {
      if (!acceptor_.is_open()) return;
      timer_.expires_at(time);
      timer_.async_wait([this](AsioError cancelled) {
        if (!cancelled) events_.on_timer();
      });
    });
  }

  void stop() override {
    post([this] {
      AsioError ignored;
      acceptor_.close(ignored);
      timer_.cancel();
      accept_pause_.cancel();
    });
    if (thread_.joinable()) thread_.join();
  }

 private:
  // Asio alone doesn't keep order: what its own thread posts can be overtaken by another's.
  void post(std::function<void()> work) {
    const std::scoped_lock lock(mutex_);
    posted_.push_back(std::move(work));
    if (posted_.size() > 1) return;
    asio::post(io_, [this] {
      std::unique_lock taking(mutex_);
      const auto batch = std::exchange(posted_, {});
      taking.unlock();
      for (const auto& next : batch) next();
    });
  }

  Connection& add(PeerId peer) {
    return *(connections_[peer] = std::make_shared<Connection>(io_, peer, events_));
  }

  void accept() {
    if (!acceptor_.is_open()) return;
    acceptor_.async_accept(caller_, [this](AsioError error, Tcp::socket socket) {
      if (!acceptor_.is_open()) return;
      if (error) return pause_accepting(error);
      const std::string address = address_of(caller_).format();
      if (const auto peer = events_.on_accept(address)) {
        add(*peer).adopt(std::move(socket));
      } else {
        const auto refused = std::make_shared<Connection>(io_, 0, events_);
        refused->adopt(std::move(socket));
        refused->send(protocol::Goodbye{peer.error()});
        refused->hang_up();
      }
      accept();
    });
  }

  // With no descriptor left, accepting fails at once and would spin.
  void pause_accepting(AsioError error) {
    log(LogLevel::warning, "can't accept a peer: {}", error.message());
    accept_pause_.expires_after(std::chrono::milliseconds(250));
    accept_pause_.async_wait([this](AsioError /*cancelled*/) { accept(); });
  }

  Events events_;
  std::mutex mutex_;  // For posted_.
  std::vector<std::function<void()>> posted_;
  asio::io_context io_{1};
  Tcp::acceptor acceptor_{io_};
  Tcp::endpoint caller_;
  asio::steady_timer timer_{io_};
  asio::steady_timer accept_pause_{io_};
  std::unordered_map<PeerId, std::shared_ptr<Connection>> connections_;
  Bound bound_;
  std::thread thread_;
};

}  // namespace

Result<std::unique_ptr<ControlChannel>> ControlChannel::listen(const Address& address) {
  try {
    return std::make_unique<AsioChannel>(address);
  } catch (const boost::system::system_error& error) {
    return fail(ErrorKind::io, "can't listen on {}: {}", address.format(), error.code().message());
  }
}

std::string boost_version() {
  return fmt::format("{}.{}.{}", BOOST_VERSION / 100000, BOOST_VERSION / 100 % 1000,
                     BOOST_VERSION % 100);
}

}  // namespace kvlane
