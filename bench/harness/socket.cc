#include "bench/harness/socket.h"

#include <thread>

#include <boost/asio/connect.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/read.hpp>
#include <boost/asio/write.hpp>

#include "core/error.h"
#include "core/text.h"

namespace kvlane::harness {

namespace asio = boost::asio;
using Tcp = asio::ip::tcp;
using AsioError = boost::system::error_code;

namespace {

// By default Asio cuts a long buffer into calls of 64 KiB, which would slow the benchmark's
// reference.
std::size_t all_at_once(AsioError error, std::size_t /*moved*/) { return error ? 0 : SIZE_MAX; }

}  // namespace

// The context never runs. Each socket has its own, so that none is in use on both sides of a fork.
struct Socket::State {
  // `open` connects the new socket, or throws.
  static Result<Socket> make(std::string_view what, const Address& address, const auto& open) try {
    Socket made;
    State& state = *(made.state_ = std::make_shared<State>());
    open(state.socket, Tcp::resolver(state.io).resolve(address.host, std::to_string(address.port)));
    state.socket.set_option(Tcp::no_delay(true));
    return made;
  } catch (const boost::system::system_error& error) {
    return fail(ErrorKind::io, "can't {} {}: {}", what, printable(address.format()),
                error.code().message());
  }

  Result<> transfer(auto buffer, bool spin, const auto& some) {
    AsioError error;
    if (socket.non_blocking() != spin) socket.non_blocking(spin, error);
    for (buffer += some(buffer, error); error == asio::error::would_block;
         buffer += some(buffer, error))
      std::this_thread::yield();
    if (error) return fail(ErrorKind::peer_lost, "the other process has ended");
    return {};
  }

  asio::io_context io;
  Tcp::socket socket{io};
};

Result<std::array<Socket, 2>> Socket::pair() {
  Result<Socket> caller;
  const auto accept = [&](Tcp::socket& socket, const auto& found) {
    Tcp::acceptor acceptor(socket.get_executor(), found.begin()->endpoint());
    caller = connect_to({"127.0.0.1", acceptor.local_endpoint().port()});
    if (caller) acceptor.accept(socket);
  };
  const Result<Socket> accepted = State::make("listen on", {"127.0.0.1", 0}, accept);
  KVLANE_TRY(caller);
  KVLANE_TRY(accepted);
  return std::array{*caller, *accepted};
}

Result<Socket> Socket::accept_one(const Address& address) {
  return State::make("listen on", address, [](Tcp::socket& socket, const auto& found) {
    for (auto next = found.begin(); !socket.is_open();) {
      try {
        Tcp::acceptor(socket.get_executor(), (next++)->endpoint()).accept(socket);
      } catch (const boost::system::system_error&) {
        if (next == found.end()) throw;
      }
    }
  });
}

Result<Socket> Socket::connect_to(const Address& address) {
  return State::make("connect to", address, [](Tcp::socket& socket, const auto& found) {
    AsioError error;
    for (int tries = 0; tries < 30; ++tries) {
      asio::connect(socket, found, error);
      if (error != asio::error::connection_refused) break;
      std::this_thread::sleep_for(std::chrono::milliseconds(100));
    }
    if (error) throw boost::system::system_error(error);
  });
}

Address Socket::local_address() const {
  const Tcp::endpoint here = state_->socket.local_endpoint();
  return {here.address().to_string(), here.port()};
}

int Socket::descriptor() const { return state_->socket.native_handle(); }

Result<> Socket::send(std::span<const std::byte> bytes, bool spin) const {
  return state_->transfer(asio::const_buffer(bytes.data(), bytes.size()), spin,
                          [&](auto rest, AsioError& error) {
                            return asio::write(state_->socket, rest, all_at_once, error);
                          });
}

Result<> Socket::receive(std::span<std::byte> bytes, bool spin) const {
  return state_->transfer(asio::mutable_buffer(bytes.data(), bytes.size()), spin,
                          [&](auto rest, AsioError& error) {
                            return asio::read(state_->socket, rest, all_at_once, error);
                          });
}

Result<> Socket::send_text(std::string_view text) const {
  const auto length = static_cast<std::uint32_t>(text.size());
  KVLANE_TRY(send(std::as_bytes(std::span(&length, 1))));
  return send(std::as_bytes(std::span(text)));
}

Result<std::string> Socket::receive_text() const {
  std::uint32_t length = 0;
  KVLANE_TRY(receive(std::as_writable_bytes(std::span(&length, 1))));
  if (length > 1 << 16) return fail(ErrorKind::corrupt, "the other end is not `kvlane bench`");
  std::string text(length, '\0');
  KVLANE_TRY(receive(std::as_writable_bytes(std::span(text))));
  return text;
}

}  // namespace kvlane::harness
