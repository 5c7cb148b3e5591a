// The UCX context, and the memory that is registered with it.
#pragma once

#include <cstdio>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include <ucp/api/ucp.h>

#include "transport/backend.h"
#include "transport/ucx/settings.h"

namespace kvlane::transport::ucx {

Library library();

Result<> check(ucs_status_t status, std::string_view what, ErrorKind kind = ErrorKind::io);

// The words of each line that `print` writes. UCX 1.13 tells what it chose in no other way.
std::vector<std::vector<std::string>> printed_words(const std::function<void(FILE*)>& print);

class Context final : public Backend {
 public:
  static Result<std::unique_ptr<Context>> create(const Options& options,
                                                 std::span<const std::string> near = {});
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  ~Context() override { ucp_cleanup(context_); }

  [[nodiscard]] bool allows_shared_memory() const override;
  [[nodiscard]] bool uses(const std::string& card) const override;
  [[nodiscard]] bool pins() const override { return pins_; }
  Result<std::unique_ptr<Registration>> register_memory(const LinkMemory& memory) override;
  Result<std::unique_ptr<Endpoint>> open_endpoint(const EndpointSetting& setting) override;

  [[nodiscard]] ucp_context_h get() const { return context_; }
  [[nodiscard]] const Settings& settings() const { return settings_; }
  [[nodiscard]] bool has_ports() const { return options_.ports.first != 0; }
  // As "tcp/lo" or "rc_mlx5/mlx5_0:1".
  [[nodiscard]] std::vector<std::string> devices() const;
  Result<ucp_mem_h> handle_of(LinkMemory& memory);
  Result<std::string> key_of(ucp_mem_h handle) const;
  // Those of devices() with which that memory is really registered.
  Result<std::vector<std::string>> devices_reaching(ucp_mem_h handle) const;

 private:
  Context(ucp_context_h context, const Settings& settings, Options options,
          std::span<const std::string> near)
      : context_(context),
        settings_(settings),
        options_(std::move(options)),
        near_(near.begin(), near.end()) {}

  // Each device, and the number of the memory domain that it belongs to.
  [[nodiscard]] std::vector<std::pair<std::string, int>> resources() const;
  [[nodiscard]] bool knows_cuda() const;

  ucp_context_h context_;
  Settings settings_;
  Options options_;
  std::vector<std::string> near_;
  bool pins_ = false;
  // For links that are opened while System V's shared memory is used up.
  std::unique_ptr<Context> network_only_;
};

}  // namespace kvlane::transport::ucx
