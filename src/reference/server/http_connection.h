// One client's connection. Only http.cc includes this, because Beast is slow to compile.
#pragma once

#include <atomic>
#include <optional>

#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/write.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/buffer_body.hpp>
#include <boost/beast/http/read.hpp>
#include <boost/beast/http/string_body.hpp>
#include <boost/beast/http/write.hpp>

#include "core/error.h"
#include "reference/server/http.h"

namespace kvlane::server {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using Tcp = asio::ip::tcp;
using Clock = std::chrono::steady_clock;
using AsioError = boost::system::error_code;

// Beast reads the requests and writes the responses. This class adds the time limits, and notices
// a client that hangs up while its answer is being computed.
class HttpConnection final : public Exchange, public std::enable_shared_from_this<HttpConnection> {
 public:
  HttpConnection(Tcp::socket socket, const HttpServer::Options& options,
                 const HttpServer::Events& events)
      : options_(options),
        events_(events),
        executor_(socket.get_executor()),
        socket_(std::move(socket)),
        timer_(executor_) {
    AsioError ignored;
    socket_.set_option(Tcp::no_delay(true), ignored);
    socket_.non_blocking(true, ignored);
    input_.reserve(kReadBytes);
  }

  // The time is for the whole request, so a request that trickles in is cut off too.
  void await_request() {
    state_ = State::receiving;
    awaited_since_ = Clock::now();
    head_only_ = false;
    serializer_.reset();
    parser_.emplace();
    parser_->header_limit(kMaxHeaderBytes);
    parser_->body_limit(options_.max_body_bytes);
    expire_after(options_.idle_time);
    http::async_read_header(socket_, input_, *parser_, then(&HttpConnection::on_header));
  }

  void refuse(int status, const std::string& message) {
    state_ = State::answering;
    keep_alive_ = false;
    events_.on_malformed(status, message, *this);
  }

  // After the response that is on its way, if any.
  void close_soon() {
    keep_alive_ = false;
    if (state_ == State::receiving) return close();
    last_call_ = true;
    expire_after(std::chrono::seconds(2));
  }

  void close() {
    closed_ = true;
    AsioError ignored;
    socket_.close(ignored);
    timer_.cancel();
  }

  // Since when it has waited for a request of which no byte has come.
  [[nodiscard]] std::optional<Clock::time_point> idle_since() const {
    if (closed_ || state_ != State::receiving || parser_->got_some() || input_.size() != 0)
      return std::nullopt;
    return awaited_since_;
  }
  [[nodiscard]] bool has_unread_input() const {
    AsioError ignored;
    return socket_.available(ignored) != 0;
  }

  [[nodiscard]] bool gone() const override { return closed_; }

  void respond(int status, std::string_view content_type, std::string body) override {
    post([this, status, type = std::string(content_type), body = std::move(body)] {
      begin_response(status, type, body.size());
      send(head_only_ ? "" : body, /*last=*/true);
    });
  }

  void send_event(std::string data, bool last) override {
    post([this, event = "data: " + std::move(data) + "\n\n", last] {
      if (!serializer_) begin_response(200, "text/event-stream", std::nullopt);
      send(event, last);
    });
  }

 private:
  static constexpr std::uint32_t kMaxHeaderBytes = 1 << 16;
  static constexpr std::size_t kReadBytes = 1 << 14;
  enum class State : std::uint8_t { receiving, answering, answered };

  // One type for all handlers, so that each of Beast's operations is compiled once.
  std::function<void(AsioError, std::size_t)> then(void (HttpConnection::*next)(AsioError)) {
    return [self = shared_from_this(), next](AsioError error, std::size_t /*bytes*/) {
      if (!self->closed_) std::invoke(next, self, error);
    };
  }

  void post(std::function<void()> work) {
    asio::post(executor_, [self = shared_from_this(), work = std::move(work)] {
      if (!self->closed_) work();
    });
  }

  void expire_after(std::chrono::duration<double> time) {
    timer_.expires_after(std::chrono::ceil<std::chrono::milliseconds>(time));
    timer_.async_wait([self = shared_from_this()](AsioError cancelled) {
      if (!cancelled) self->close();
    });
  }

  void on_header(AsioError error) {
    if (error || parser_->is_done()) return on_request(error);
    if (parser_->get().count(http::field::expect) == 0) return read_body({});
    constexpr std::string_view kGoOn = "HTTP/1.1 100 Continue\r\n\r\n";
    asio::async_write(socket_, asio::buffer(kGoOn), then(&HttpConnection::read_body));
  }

  void read_body(AsioError error) {
    if (error) return close();
    http::async_read(socket_, input_, *parser_, then(&HttpConnection::on_request));
  }

  void on_request(AsioError error) {
    if (error) return on_unreadable(error);
    state_ = State::answering;
    timer_.cancel();
    auto& message = parser_->get();
    version_ = message.version();
    keep_alive_ = message.keep_alive();
    head_only_ = message.method() == http::verb::head;
    const std::string target(message.target());
    events_.on_request(
        {head_only_ ? "GET" : std::string(message.method_string()),
         target.substr(0, target.find('?')), std::string(message[http::field::authorization]),
         std::string(message["X-Request-Id"]), std::move(message.body())},
        shared_from_this());
    watch_for_hang_up();
  }

  void on_unreadable(AsioError error) {
    const AsioError ended = http::error::end_of_stream;
    if (error.category() != ended.category() || error == ended ||
        error == http::error::partial_message)
      return close();
    if (error == http::error::body_limit)
      return refuse(413,
                    fmt::format("the body is over the limit of {} bytes", options_.max_body_bytes));
    if (error == http::error::header_limit)
      return refuse(431,
                    fmt::format("the headers are over the limit of {} bytes", kMaxHeaderBytes));
    refuse(400, "the request is not HTTP: " + error.message());
  }

  // Between two of Beast's reads. What comes meanwhile is kept for the next request, if there is
  // one.
  void watch_for_hang_up() {
    if (!keep_alive_) input_.clear();
    if (input_.size() > kMaxHeaderBytes || std::exchange(watching_, true)) return;
    socket_.async_wait(Tcp::socket::wait_read, [this, self = shared_from_this()](AsioError error) {
      watching_ = false;
      if (error || state_ == State::receiving) return;
      input_.commit(socket_.read_some(input_.prepare(kReadBytes), error));
      if (error && error != asio::error::would_block) return close();
      watch_for_hang_up();
    });
  }

  void begin_response(int status, const std::string& type, std::optional<std::size_t> length) {
    keep_alive_ = keep_alive_ && (length || version_ >= 11);
    response_ = {static_cast<http::status>(status), version_};
    response_.set(http::field::content_type, type);
    response_.set(http::field::cache_control, "no-store");
    if (status == 401) response_.set(http::field::www_authenticate, "Bearer");
    if (length) response_.content_length(*length);
    if (!length && version_ >= 11) response_.chunked(true);
    response_.keep_alive(keep_alive_);
    serializer_.emplace(response_);
  }

  void send(const std::string& bytes, bool last) {
    queued_ += bytes;
    if (last) state_ = State::answered;
    if (!std::exchange(writing_, true)) write(http::error::need_buffer);
  }

  // The time limit is for each write. The time that the model takes is not the client's.
  void write(AsioError error) {
    if (error && error != http::error::need_buffer) return close();
    const bool more = state_ != State::answered;
    writing_ = error ? !more || !queued_.empty() : !serializer_->is_done();
    if (!last_call_) timer_.cancel();
    if (!writing_) {
      if (!more) end_exchange();
      return;
    }
    if (error) {
      output_ = std::exchange(queued_, {});
      response_.body() = {output_.empty() ? nullptr : output_.data(), output_.size(), more};
    }
    if (!last_call_) expire_after(options_.idle_time);
    http::async_write_some(socket_, *serializer_, then(&HttpConnection::write));
  }

  // Closing with unread input would reset the connection, and the client could lose the response.
  void end_exchange() {
    if (keep_alive_) return await_request();
    if (last_call_) return close();
    AsioError ignored;
    socket_.shutdown(Tcp::socket::shutdown_send, ignored);
    expire_after(std::chrono::seconds(2));
    watch_for_hang_up();
  }

  const HttpServer::Options& options_;
  const HttpServer::Events& events_;
  const Tcp::socket::executor_type executor_;
  Tcp::socket socket_;
  asio::steady_timer timer_;
  boost::beast::flat_buffer input_{std::size_t{2} * kMaxHeaderBytes};
  std::optional<http::request_parser<http::string_body>> parser_;
  http::response<http::buffer_body> response_;
  std::optional<http::response_serializer<http::buffer_body>> serializer_;
  std::string output_;  // The serializer's buffer.
  std::string queued_;  // Its next one.
  State state_ = State::receiving;
  Clock::time_point awaited_since_;
  unsigned version_ = 11;
  std::atomic<bool> closed_ = false;
  bool keep_alive_ = true;
  bool last_call_ = false;
  bool head_only_ = false;
  bool watching_ = false;
  bool writing_ = false;
};

}  // namespace kvlane::server
