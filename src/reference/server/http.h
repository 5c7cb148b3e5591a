// HTTP/1.1 on one thread, with Boost.Beast, which only http.cc includes.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "kvlane/result.h"

namespace kvlane::server {

struct HttpRequest {
  std::string method;
  std::string path;  // Without its query.
  std::string authorization;
  std::string request_id;
  std::string body;
};

// The answer to one request: whole, or as a stream of events. Any thread may call it.
class Exchange {
 public:
  virtual ~Exchange() = default;

  // The client has hung up, or has been cut off.
  [[nodiscard]] virtual bool gone() const = 0;
  virtual void respond(int status, std::string_view content_type, std::string body) = 0;
  // The first begins the response.
  virtual void send_event(std::string data, bool last) = 0;
};

class HttpServer {
 public:
  struct Options {
    std::string host;
    std::uint16_t port = 0;
    std::uint64_t max_body_bytes = 0;
    std::chrono::duration<double> idle_time{};
  };
  // Called on the thread that runs the server.
  struct Events {
    std::function<void(const HttpRequest&, const std::shared_ptr<Exchange>&)> on_request;
    // For what can't be read as a request. The connection is then closed.
    std::function<void(int status, const std::string& message, Exchange&)> on_malformed;
    std::function<void()> on_signal;  // SIGTERM or SIGINT.
  };

  // Takes the port, to which nobody can connect before run. It also raises the process's limit of
  // descriptors as far as it may.
  static Result<std::unique_ptr<HttpServer>> bind(const Options& options);
  virtual ~HttpServer() = default;

  [[nodiscard]] virtual std::string url() const = 0;
  [[nodiscard]] virtual bool on_loopback() const = 0;
  // Calls `on_ready` once it listens, and returns after stop.
  virtual Result<> run(Events events, const std::function<void()>& on_ready) = 0;
  // From the server's thread. Replaces the last one, and stop cancels it.
  virtual void set_alarm(std::chrono::duration<double> delay, std::function<void()> ring) = 0;
  // From any thread. Responses that are on their way get two seconds.
  virtual void stop() = 0;
};

}  // namespace kvlane::server
