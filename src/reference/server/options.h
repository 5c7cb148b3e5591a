// The options of `kvlane serve`. Each is a flag and a key of its TOML file, by one table.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "kvlane/agent.h"
#include "options/options.h"

namespace kvlane::server {

struct Options {
  // Errors name the file and the line.
  Result<> read(const std::string& file);
  // From a flag, which only a list's may have several values.
  Result<> set(std::string_view key, const std::vector<std::string>& values);

  [[nodiscard]] bool takes_updates() const { return !update_root.empty() || !update_key.empty(); }

  std::string role = "both";
  std::string model{};
  std::string served_model_name{};
  std::string host = "127.0.0.1";
  std::int64_t port = 8000;
  std::string api_key{};
  std::string update_key{};
  std::int64_t max_body_bytes = 8 << 20;
  double idle_seconds = 60;
  double drain_seconds = 30;
  std::int64_t max_queued = 1024;

  std::int64_t tp = 1;
  std::int64_t threads = 0;
  std::string quantization{};
  std::string execution = "auto";
  std::string kv_cache_dtype = "auto";
  std::int64_t block_size = 16;
  std::int64_t cache_tokens = 16384;
  std::string weights_version{};
  std::string update_root{};
  bool await_weights = false;

  std::string on_hand_off_failure = "recompute";
  double hand_off_timeout_seconds = 30;
  AgentOptions agent{};
};

// With its agents' options.
std::vector<Option> options_of(Options& options);

}  // namespace kvlane::server
