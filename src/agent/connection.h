// One control connection: each message is a 32-bit little-endian length and that much JSON.
// Only control_channel.cc includes this, because Asio is slow to compile.
#pragma once

#include <fcntl.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <string>
#include <utility>

#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/steady_timer.hpp>

#include "agent/control_channel.h"
#include "core/error.h"

namespace kvlane {

namespace asio = boost::asio;
using Tcp = asio::ip::tcp;
using AsioError = boost::system::error_code;

// A program that the host starts must not keep our sockets open after we have died.
inline void close_on_exec(int descriptor) { fcntl(descriptor, F_SETFD, FD_CLOEXEC); }

// Its pending operations keep it alive.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  Connection(asio::io_context& io, protocol::PeerId peer, const ControlChannel::Events& events)
      : peer_(peer), events_(events), socket_(io), resolver_(io), linger_(io) {}

  void adopt(Tcp::socket socket) {
    socket_ = std::move(socket);
    begin();
  }

  void dial(const std::string& text, bool loopback_only) {
    const auto address = Address::parse(text);
    if (!address) {
      report(address.error());
      return close();
    }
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
    const std::string text = protocol::encode(message);
    const auto length = static_cast<std::uint32_t>(text.size());
    queued_.append(reinterpret_cast<const char*>(&length), sizeof length).append(text);
    write();
  }

  // Closing with unread input would reset the connection, and the peer could lose our last
  // messages. So we shut our half, and read on until the peer has closed.
  void hang_up() {
    reporting_ = false;
    hanging_up_ = true;
    if (closed_) return;
    linger_.expires_after(std::chrono::seconds(1));
    linger_.async_wait([self = shared_from_this()](AsioError /*error*/) { self->close(); });
    write();
  }

 private:
  // Tries the endpoints in turn.
  void connect(std::vector<Tcp::endpoint> endpoints, bool loopback_only) {
    if (closed_) return;
    if (loopback_only) std::erase_if(endpoints, [](auto& e) { return !e.address().is_loopback(); });
    if (endpoints.empty()) {
      report(fail(ErrorKind::denied,
                  "this agent listens on loopback, and so dials no other host; set `listen`"));
      return close();
    }
    AsioError ignored;
    socket_.close(ignored);
    const Tcp::endpoint first = endpoints.front();
    endpoints.erase(endpoints.begin());
    socket_.async_connect(first, [self = shared_from_this(), endpoints](AsioError error) {
      if (!error) return self->begin();
      if (endpoints.empty()) return self->report_lost("can't connect", error);
      self->connect(endpoints, false);
    });
    close_on_exec(socket_.native_handle());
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
                              if (self->reporting_) self->deliver({self->buffer_.data(), bytes});
                              self->read();
                            });
  }

  void deliver(std::string_view bytes) {
    received_ += bytes;
    std::string_view rest = received_;
    for (std::uint32_t length = 0; rest.size() >= sizeof length;) {
      std::memcpy(&length, rest.data(), sizeof length);
      if (length > kMaxMessageBytes) {
        return report(fail(ErrorKind::corrupt,
                           "a message of {} bytes is over the limit of {}; is this a kvlane agent?",
                           length, kMaxMessageBytes));
      }
      if (rest.size() < sizeof length + length) break;
      auto message = protocol::decode(rest.substr(sizeof length, length));
      if (!message) return report(message.error());
      events_.on_message(peer_, std::move(*message));
      rest.remove_prefix(sizeof length + length);
    }
    received_.erase(0, received_.size() - rest.size());
  }

  // Messages that queue up during one write go out together in the next.
  void write() {
    if (!writable_) return;
    if (writing_.empty()) std::swap(writing_, queued_);
    if (writing_.empty()) {
      AsioError ignored;
      if (hanging_up_) socket_.shutdown(Tcp::socket::shutdown_send, ignored);
      return;
    }
    writable_ = false;
    socket_.async_write_some(asio::buffer(writing_),
                             [self = shared_from_this()](AsioError error, std::size_t bytes) {
                               // The read will fail too, but only after it has delivered what the
                               // peer sent.
                               if (error) return;
                               self->writing_.erase(0, bytes);
                               self->writable_ = !self->closed_;
                               self->write();
                             });
  }

  void report(const Error& error) {
    if (std::exchange(reporting_, false)) events_.on_failure(peer_, error);
  }

  void report_lost(std::string_view what, AsioError error) {
    report(fail(ErrorKind::peer_lost, "{}: {}", what, error.message()));
    close();
  }

  void close() {
    closed_ = true;
    writable_ = false;
    AsioError ignored;
    socket_.close(ignored);
    resolver_.cancel();
    linger_.cancel();
  }

  protocol::PeerId peer_;
  const ControlChannel::Events& events_;
  Tcp::socket socket_;
  Tcp::resolver resolver_;
  asio::steady_timer linger_;
  bool reporting_ = true;
  bool writable_ = false;  // Connected, and no write is pending.
  bool hanging_up_ = false;
  bool closed_ = false;
  std::array<char, 16384> buffer_{};
  std::string received_;
  std::string writing_;
  std::string queued_;
};

}  // namespace kvlane
