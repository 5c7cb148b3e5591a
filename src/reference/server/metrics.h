// The server's own metrics; docs/serving.md lists them. Any thread may call these.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "kvlane/result.h"
#include "reference/model/paged_cache.h"

namespace kvlane::server {

class Metrics {
 public:
  struct Load {
    std::int64_t waiting = 0;
    std::int64_t running = 0;
    std::int64_t used_blocks = 0;
  };

  explicit Metrics(const model::CacheShape& cache);
  ~Metrics();

  void set(const Load& load);
  [[nodiscard]] std::int64_t requests_in_hand() const;
  void computed(std::int64_t prompt_tokens);
  void generated();
  void pulled(std::int64_t prompt_tokens);
  void pull_failed(bool recomputed);
  [[nodiscard]] std::string render() const;

 private:
  struct Families;
  std::unique_ptr<Families> families_;
  std::int64_t blocks_;
};

}  // namespace kvlane::server
