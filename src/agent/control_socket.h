// The socket of one control connection.
// Only control_channel.cc includes this, because Asio is slow to compile.
#pragma once

#include <fcntl.h>

#include <algorithm>
#include <array>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/steady_timer.hpp>

#include "agent/control_channel.h"
#include "core/error.h"
#include "core/fork.h"
#include "protocol/framer.h"

namespace kvlane {

namespace asio = boost::asio;
using Tcp = asio::ip::tcp;
using AsioError = boost::system::error_code;

// A program that the host starts must not keep our sockets open after we have died.
inline void close_on_exec(int descriptor) { fcntl(descriptor, F_SETFD, FD_CLOEXEC); }

inline std::optional<SocketAddress> socket_address(const Tcp::endpoint& endpoint) {
  return SocketAddress::of(endpoint.data(), endpoint.size());
}

// Of `kind`, unless a limit was reached.
inline Error socket_error(ErrorKind kind, std::string_view what, AsioError error) {
  const bool at_limit = error == asio::error::no_descriptors ||
                        error == boost::system::errc::too_many_files_open_in_system;
  return fail(at_limit ? ErrorKind::exhausted : kind, "{}: {}", what, error.message());
}

// Of a name's addresses, one that this host has no way to says least about the peer. A refusal
// means that the peer is dead, unless another address leaves that open.
inline AsioError most_telling(AsioError earlier, AsioError later) {
  const auto weight = [](AsioError error) {
    if (!error) return 0;
    if (error == boost::system::errc::address_not_available ||
        error == asio::error::address_family_not_supported ||
        error == asio::error::network_unreachable)
      return 1;
    return error == asio::error::connection_refused ? 2 : 3;
  };
  return weight(earlier) > weight(later) ? earlier : later;
}

// Its pending operations keep it alive.
class ControlSocket : public std::enable_shared_from_this<ControlSocket> {
 public:
  // Called once, when a caller has proved the secret or failed to. It may still be refused.
  using Gate = std::function<Result<protocol::SocketId>(const Result<>& proven)>;

  ControlSocket(asio::io_context& io, const ControlChannel::Events& events,
                std::optional<protocol::Handshake> handshake)
      : events_(events), framer_(std::move(handshake)), socket_(io), resolver_(io), timer_(io) {}

  void adopt(Tcp::socket socket, Gate gate, protocol::Duration patience) {
    socket_ = std::move(socket);
    gate_ = std::move(gate);
    begin();
    if (framer_.trusted()) return pass_gate({});
    timer_.expires_after(patience);
    timer_.async_wait([self = shared_from_this(), patience](AsioError /*cancelled*/) {
      if (!self->gate_) return;
      self->report(
          fail(ErrorKind::peer_lost, "no proof of the secret came in {} ms", patience.count()));
    });
  }

  void dial(protocol::SocketId id, const std::string& text, bool loopback_only,
            std::string interface) {
    id_ = id;
    interface_ = std::move(interface);
    const auto address = Address::parse(text);
    if (!address) return abandon(address.error());
    AsioError is_name;
    const auto ip = asio::ip::make_address(address->host, is_name);
    // A number needs no look-up, and so doesn't queue behind another peer's slow one.
    if (!is_name) return connect({{ip, address->port}}, loopback_only);
    resolver_.async_resolve(
        address->host, std::to_string(address->port), Tcp::resolver::numeric_service,
        [self = shared_from_this(), loopback_only](AsioError error, const auto& found) {
          if (error) return self->report_lost("can't resolve the host", error);
          self->connect({found.begin(), found.end()}, loopback_only);
        });
  }

  void send(const protocol::Message& message) {
    if (closed_) return;
    framer_.send(message);
    if (framer_.waiting_bytes() > kMaxUnsentBytes) {
      return abandon(fail(ErrorKind::exhausted, "it has left more than {} bytes of messages unread",
                          kMaxUnsentBytes));
    }
    write();
  }

  // Closing with unread input would reset the connection, and the peer could lose our last
  // messages. So we shut our half, and read on until the peer has closed. A handshake still goes
  // on, since those messages wait for it.
  void hang_up() {
    reporting_ = false;
    hanging_up_ = true;
    if (closed_) return;
    timer_.expires_after(std::chrono::seconds(1));
    timer_.async_wait([self = shared_from_this()](AsioError cancelled) {
      if (!cancelled) self->close();
    });
    write();
  }

  // Reports the failure, and closes at once.
  void abandon(const Error& error) {
    report(error);
    close();
  }

 private:
  // Tries the endpoints in turn.
  void connect(std::vector<Tcp::endpoint> endpoints, bool loopback_only, AsioError earlier = {}) {
    if (closed_) return;
    if (loopback_only) std::erase_if(endpoints, [](auto& e) { return !e.address().is_loopback(); });
    if (endpoints.empty()) {
      return abandon(
          fail(ErrorKind::denied,
               "this agent listens on loopback, and so dials no other host; set `listen`"));
    }
    AsioError ignored;
    socket_.close(ignored);
    const Tcp::endpoint first = endpoints.front();
    endpoints.erase(endpoints.begin());
    if (!interface_.empty()) {
      socket_.open(first.protocol(), ignored);
      setsockopt(socket_.native_handle(), SOL_SOCKET, SO_BINDTODEVICE, interface_.data(),
                 static_cast<socklen_t>(interface_.size()));
    }
    socket_.async_connect(first, [self = shared_from_this(), endpoints, earlier](AsioError error) {
      if (!error) return self->begin();
      error = most_telling(earlier, error);
      if (endpoints.empty()) return self->report_lost("can't connect", error);
      self->connect(endpoints, false, error);
    });
    close_on_exec(socket_.native_handle());
    dialed_ = {socket_address(socket_.local_endpoint(ignored)), socket_address(first)};
  }

  void begin() {
    if (closed_) return;
    close_on_exec(socket_.native_handle());
    AsioError ignored;
    socket_.set_option(Tcp::no_delay(true), ignored);
    writable_ = true;
    read();
    write();
  }

  void read() {
    socket_.async_read_some(asio::buffer(buffer_),
                            [self = shared_from_this()](AsioError error, std::size_t bytes) {
                              if (error) return self->report_lost("the connection was lost", error);
                              self->deliver({self->buffer_.data(), bytes});
                              self->read();
                            });
  }

  // A stranger can only be given up; a peer's hang-up is the node's to ask for.
  void pass_gate(const Result<>& proven) {
    const auto peer = std::exchange(gate_, {})(proven);
    if (peer) {
      id_ = *peer;
      timer_.cancel();
      return;
    }
    broken_ = true;
    framer_.turn_away(peer.error());
    hang_up();
  }

  [[nodiscard]] bool shaking_hands() const { return !framer_.trusted() && !broken_; }

  void deliver(std::string_view bytes) {
    if (reporting_ || shaking_hands()) framer_.receive(bytes);
    while (reporting_ || shaking_hands()) {
      auto message = framer_.next();
      if (!message) {
        report(message.error());
        break;
      }
      if (gate_ && framer_.trusted()) pass_gate({});
      if (!*message || !reporting_) break;
      events_.on_message(id_, std::move(**message));
    }
    write();
  }

  // Messages that queue up during one write go out together in the next.
  void write() {
    if (!writable_) return;
    if (written_ == writing_.size()) {
      writing_ = framer_.take_output();
      written_ = 0;
    }
    if (writing_.empty()) {
      AsioError ignored;
      if (hanging_up_ && !shaking_hands()) socket_.shutdown(Tcp::socket::shutdown_send, ignored);
      return;
    }
    writable_ = false;
    socket_.async_write_some(asio::buffer(writing_) + written_,
                             [self = shared_from_this()](AsioError error, std::size_t bytes) {
                               // The read will fail too, but only after it has delivered what the
                               // peer sent.
                               if (error) return;
                               self->written_ += bytes;
                               self->writable_ = !self->closed_;
                               self->write();
                             });
  }

  void report(const Error& error) {
    broken_ = true;
    if (gate_) return pass_gate(error);
    if (std::exchange(reporting_, false)) events_.on_failure(id_, error, refused_);
  }

  void report_lost(std::string_view what, AsioError error) {
    refused_ = error == asio::error::connection_refused;
    abandon(socket_error(ErrorKind::peer_lost, what, error));
  }

  void close() {
    closed_ = true;
    writable_ = false;
    AsioError ignored;
    socket_.close(ignored);
    resolver_.cancel();
    timer_.cancel();
  }

  const ControlChannel::Events& events_;
  protocol::Framer framer_;
  Gate gate_;  // Until the caller has passed it.
  protocol::SocketId id_ = 0;
  std::string interface_;
  ParentOnlySockets dialed_;  // The listener's entry covers a socket that was accepted.
  Tcp::socket socket_;
  Tcp::resolver resolver_;
  asio::steady_timer timer_;  // For the proof, and then for the hang-up.
  bool reporting_ = true;
  bool broken_ = false;
  bool refused_ = false;
  bool writable_ = false;  // Connected, and no write is pending.
  bool hanging_up_ = false;
  bool closed_ = false;
  std::array<char, 16384> buffer_{};
  std::string writing_;
  std::size_t written_ = 0;
};

}  // namespace kvlane
