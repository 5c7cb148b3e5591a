// One client's connection. Only http.cc includes this, because Beast is slow to compile.
#pragma once

#include <array>
#include <atomic>
#include <optional>
#include <sstream>

#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/beast/http/parser.hpp>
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

// It reads on while a request is being answered, which is how a hang-up is noticed.
class HttpConnection final : public Exchange, public std::enable_shared_from_this<HttpConnection> {
 public:
  HttpConnection(Tcp::socket socket, const HttpServer::Options& options,
                 const HttpServer::Events& events)
      : options_(options),
        events_(events),
        executor_(socket.get_executor()),
        socket_(std::move(socket)),
        timer_(executor_) {}

  void start() {
    AsioError ignored;
    socket_.set_option(Tcp::no_delay(true), ignored);
    await_request();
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
    if (closed_ || state_ != State::receiving || parser_->got_some() || !input_.empty())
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
      send(head(status, type, body.size()) + (head_only_ ? "" : body), /*last=*/true);
    });
  }

  void send_event(std::string data, bool last) override {
    post([this, event = "data: " + std::move(data) + "\n\n", last] {
      const std::string start =
          std::exchange(streaming_, true) ? "" : head(200, "text/event-stream", std::nullopt);
      if (version_ < 11) return send(start + event, last);
      send(fmt::format("{}{:x}\r\n{}\r\n{}", start, event.size(), event, last ? "0\r\n\r\n" : ""),
           last);
    });
  }

 private:
  static constexpr std::uint32_t kMaxHeaderBytes = 1 << 16;
  enum class State : std::uint8_t { receiving, answering, answered, closing };

  void post(std::function<void()> work) {
    asio::post(executor_, [self = shared_from_this(), work = std::move(work)] { work(); });
  }

  std::string head(int status, const std::string& content_type, std::optional<std::size_t> length) {
    keep_alive_ = keep_alive_ && (length || version_ >= 11);
    http::response<http::string_body> response(static_cast<http::status>(status), version_);
    response.set(http::field::content_type, content_type);
    response.set(http::field::cache_control, "no-store");
    if (status == 401) response.set(http::field::www_authenticate, "Bearer");
    length ? response.content_length(*length) : response.chunked(version_ >= 11);
    response.keep_alive(keep_alive_);
    std::ostringstream text;
    text << response.base();
    return text.str();
  }

  void expire_after(std::chrono::duration<double> time) {
    timer_.expires_after(std::chrono::ceil<std::chrono::milliseconds>(time));
    timer_.async_wait([self = shared_from_this()](AsioError cancelled) {
      if (!cancelled) self->close();
    });
  }

  // The time is for the whole request, so one that trickles in is cut off too.
  void await_request() {
    state_ = State::receiving;
    awaited_since_ = Clock::now();
    streaming_ = head_only_ = continued_ = false;
    parser_.emplace();
    parser_->eager(true);
    parser_->header_limit(kMaxHeaderBytes);
    parser_->body_limit(options_.max_body_bytes);
    expire_after(options_.idle_time);
    parse();
    read();
  }

  void read() {
    if (closed_ || reading_ || (state_ != State::receiving && input_.size() > kMaxHeaderBytes))
      return;
    reading_ = true;
    socket_.async_read_some(asio::buffer(buffer_),
                            [self = shared_from_this()](AsioError error, std::size_t bytes) {
                              self->reading_ = false;
                              if (error) return self->close();
                              if (self->state_ == State::receiving || self->keep_alive_)
                                self->input_.append(self->buffer_.data(), bytes);
                              self->parse();
                              self->read();
                            });
  }

  void parse() {
    if (state_ != State::receiving) return;
    for (AsioError error; !input_.empty() && !error && !parser_->is_done();) {
      input_.erase(0, parser_->put(asio::buffer(input_), error));
      if (error == http::error::need_more && input_.size() <= kMaxHeaderBytes) break;
      if (error) input_.clear();
      if (error == http::error::body_limit)
        return refuse(
            413, fmt::format("the body is over the limit of {} bytes", options_.max_body_bytes));
      if (error == http::error::header_limit)
        return refuse(431,
                      fmt::format("the headers are over the limit of {} bytes", kMaxHeaderBytes));
      if (error) return refuse(400, "the request is not HTTP: " + error.message());
    }
    auto& message = parser_->get();
    if (!parser_->is_done()) {
      if (parser_->is_header_done() && message.count(http::field::expect) != 0 &&
          !std::exchange(continued_, true))
        send("HTTP/1.1 100 Continue\r\n\r\n", /*last=*/false);
      return;
    }
    state_ = State::answering;
    timer_.cancel();
    version_ = message.version();
    keep_alive_ = message.keep_alive();
    head_only_ = message.method() == http::verb::head;
    const std::string target(message.target());
    events_.on_request(
        {head_only_ ? "GET" : std::string(message.method_string()),
         target.substr(0, target.find('?')), std::string(message[http::field::authorization]),
         std::string(message["X-Request-Id"]), std::move(message.body())},
        shared_from_this());
  }

  void send(const std::string& bytes, bool last) {
    if (closed_) return;
    queued_ += bytes;
    if (last) state_ = State::answered;
    if (!writing_) write();
  }

  void write() {
    if (written_ == output_.size()) {
      output_ = std::exchange(queued_, {});
      written_ = 0;
    }
    writing_ = !output_.empty();
    // The time that the model takes is not the client's.
    if (state_ != State::receiving && !last_call_)
      writing_ ? expire_after(options_.idle_time) : void(timer_.cancel());
    if (!writing_) return state_ == State::answered ? end_exchange() : void();
    socket_.async_write_some(asio::buffer(output_) + written_,
                             [self = shared_from_this()](AsioError error, std::size_t bytes) {
                               if (error || self->closed_) return self->close();
                               self->written_ += bytes;
                               self->write();
                             });
  }

  // Closing with unread input would reset the connection, and the client could lose the response.
  void end_exchange() {
    if (keep_alive_) return await_request();
    if (last_call_) return close();
    state_ = State::closing;
    input_.clear();
    AsioError ignored;
    socket_.shutdown(Tcp::socket::shutdown_send, ignored);
    expire_after(std::chrono::seconds(2));
    read();
  }

  const HttpServer::Options& options_;
  const HttpServer::Events& events_;
  const Tcp::socket::executor_type executor_;
  Tcp::socket socket_;
  asio::steady_timer timer_;
  std::optional<http::request_parser<http::string_body>> parser_;
  State state_ = State::receiving;
  Clock::time_point awaited_since_;
  unsigned version_ = 11;
  std::atomic<bool> closed_ = false;
  bool keep_alive_ = true;
  bool last_call_ = false;
  bool head_only_ = false;
  bool continued_ = false;
  bool streaming_ = false;
  bool reading_ = false;
  bool writing_ = false;
  std::array<char, 16384> buffer_{};
  std::string input_;
  std::string output_;
  std::size_t written_ = 0;
  std::string queued_;
};

}  // namespace kvlane::server
