#include "agent/control_channel.h"

#include <sys/eventfd.h>

#include <map>
#include <mutex>
#include <thread>
#include <unordered_map>
#include <utility>

#include <boost/asio/post.hpp>
#include <boost/system/system_error.hpp>
#include <boost/version.hpp>

#include "agent/control_socket.h"
#include "core/descriptor.h"
#include "core/log.h"
#include "core/random.h"
#include "core/thread.h"

namespace kvlane {
namespace {

using protocol::Handshake;
using protocol::SocketId;

Address address_of(const Tcp::endpoint& endpoint) {
  return {endpoint.address().to_string(), endpoint.port()};
}

Error cannot_listen(const Address& address, AsioError error) {
  return socket_error(ErrorKind::io, "can't listen on " + address.format(), error);
}

class AsioChannel final : public ControlChannel {
 public:
  // Throws boost::system::system_error.
  AsioChannel(const Address& address, Identity identity) : identity_(std::move(identity)) {
    const auto found = Tcp::resolver(io_).resolve(address.host, std::to_string(address.port),
                                                  Tcp::resolver::numeric_service);
    // Of a name's addresses, IPv4 is the likelier to be reachable.
    const auto v4 = std::ranges::find_if(
        found, [](const auto& entry) { return entry.endpoint().address().is_v4(); });
    const Tcp::endpoint wanted = (v4 == found.end() ? found.begin() : v4)->endpoint();
    acceptor_.open(wanted.protocol());
    close_on_exec(acceptor_.native_handle());
    acceptor_.set_option(Tcp::acceptor::reuse_address(true));
    acceptor_.non_blocking(true);
    acceptor_.bind(wanted);
    const Tcp::endpoint local = acceptor_.local_endpoint();
    listening_ = {socket_address(local), std::nullopt};
    bound_ = {address_of(local), local.address().is_loopback(), local.address().is_unspecified()};
  }

  [[nodiscard]] const Bound& bound() const override { return bound_; }

  Result<> start(Events events) override {
    events_ = std::move(events);
    AsioError error;
    acceptor_.listen(Tcp::acceptor::max_listen_connections, error);
    if (error) return cannot_listen(bound_.address, error);
    accept();
    KVLANE_ASSIGN(thread_, start_thread("kvlane-control", [this] { io_.run(); }));
    return {};
  }

  void dial(SocketId id, std::string address, protocol::Incarnation wanted,
            std::string interface) override {
    post([this, id, address = std::move(address), wanted, interface = std::move(interface)] {
      connections_[id] = make_connection(Handshake::Side::decode, wanted);
      connections_[id]->dial(id, address, bound_.loopback, interface);
    });
  }

  void send(SocketId id, protocol::Message message) override {
    post([this, id, message = std::move(message)] {
      const auto found = connections_.find(id);
      if (found != connections_.end()) found->second->send(message);
    });
  }

  void hang_up(SocketId id) override {
    post([this, id] {
      if (const auto entry = connections_.extract(id)) entry.mapped()->hang_up();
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
      // A child that is between fork and exec still has the socket, and would keep it listening.
      shutdown(acceptor_.native_handle(), SHUT_RDWR);
      acceptor_.close(ignored);
      timer_.cancel();
      accept_pause_.cancel();
      while (!strangers_.empty()) drop_stranger({ErrorKind::peer_lost, "the agent was closed"});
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

  std::shared_ptr<ControlSocket> make_connection(Handshake::Side side,
                                                 protocol::Incarnation prefill) {
    std::optional<Handshake> handshake;
    if (identity_.secret)
      handshake.emplace(side, identity_.secret, protocol::Nonce{secure_random(), secure_random()},
                        prefill);
    return std::make_shared<ControlSocket>(io_, events_, std::move(handshake));
  }

  // It waits first, because without a descriptor accept fails even if nobody is calling.
  void accept() {
    if (!acceptor_.is_open()) return;
    acceptor_.async_wait(Tcp::acceptor::wait_read, [this](AsioError error) {
      if (!acceptor_.is_open()) return;
      Tcp::socket socket(io_);
      acceptor_.accept(socket, caller_, error);
      if (!error) {
        greet(std::move(socket));
      } else if (error != asio::error::would_block && !refuse_with_spare(error)) {
        return pause_accepting(error);
      }
      warned_of_pause_ = false;
      accept();
    });
  }

  // Borrows the spare descriptor for just long enough to tell the caller why it is refused.
  bool refuse_with_spare(AsioError cause) {
    spare_ = Descriptor();
    Tcp::socket socket(io_);
    AsioError error;
    acceptor_.accept(socket, caller_, error);
    const bool accepted = !error;
    if (accepted) {
      const Error why = socket_error(ErrorKind::io, "it can't take a connection", cause);
      protocol::Framer framer(std::nullopt);
      framer.turn_away(why);
      socket.send(asio::buffer(framer.take_output()), 0, error);
      socket.close(error);
      events_.on_turned_away(why.within("caller " + address_of(caller_).format()));
    }
    spare_ = Descriptor(eventfd(0, EFD_CLOEXEC));
    return accepted;
  }

  void greet(Tcp::socket socket) {
    std::erase_if(strangers_, [](const auto& entry) { return entry.second.expired(); });
    if (strangers_.size() == kMaxStrangers) {
      drop_stranger(fail(ErrorKind::exhausted, "{} callers may be proving the secret at once",
                         kMaxStrangers));
    }
    const std::uint64_t id = ++last_stranger_;
    const auto connection = make_connection(Handshake::Side::prefill, identity_.incarnation);
    strangers_[id] = connection;
    const auto gate = [this, id, address = address_of(caller_).format()](const Result<>& proven) {
      Result<SocketId> peer = proven ? events_.on_accept(address) : proven.error();
      if (peer) connections_[*peer] = strangers_.extract(id).mapped().lock();
      if (!peer) events_.on_turned_away(peer.error().within("caller " + address));
      return peer;
    };
    connection->adopt(std::move(socket), gate, identity_.patience);
  }

  void drop_stranger(const Error& why) {
    if (const auto oldest = strangers_.extract(strangers_.begin()).mapped().lock())
      oldest->abandon(why);
  }

  // Accepting would fail again at once, and spin.
  void pause_accepting(AsioError error) {
    if (!std::exchange(warned_of_pause_, true))
      log(LogLevel::warning, "can't accept a peer: {}", error.message());
    accept_pause_.expires_after(std::chrono::milliseconds(50));
    accept_pause_.async_wait([this](AsioError /*cancelled*/) { accept(); });
  }

  Identity identity_;
  Events events_;
  std::mutex mutex_;  // For posted_.
  std::vector<std::function<void()>> posted_;
  ParentOnlySockets listening_;
  asio::io_context io_{1};
  Tcp::acceptor acceptor_{io_};
  Tcp::endpoint caller_;
  asio::steady_timer timer_{io_};
  asio::steady_timer accept_pause_{io_};
  std::unordered_map<SocketId, std::shared_ptr<ControlSocket>> connections_;
  // Oldest first, and with those that have been refused but not yet closed.
  std::map<std::uint64_t, std::weak_ptr<ControlSocket>> strangers_;
  std::uint64_t last_stranger_ = 0;
  Descriptor spare_{eventfd(0, EFD_CLOEXEC)};
  bool warned_of_pause_ = false;
  Bound bound_;
  std::thread thread_;
};

}  // namespace

Result<std::unique_ptr<ControlChannel>> ControlChannel::bind(const Address& address,
                                                             Identity identity) {
  try {
    return std::make_unique<AsioChannel>(address, std::move(identity));
  } catch (const boost::system::system_error& error) {
    return cannot_listen(address, error.code());
  }
}

std::string boost_version() {
  return fmt::format("{}.{}.{}", BOOST_VERSION / 100000, BOOST_VERSION / 100 % 1000,
                     BOOST_VERSION % 100);
}

}  // namespace kvlane
