// What the copies of a Shard share.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <shared_mutex>
#include <string>
#include <utility>

#include "kvlane/weights.h"
#include "weights/load/arrivals.h"
#include "weights/store/storage.h"

namespace kvlane::weights {

enum class Health : std::uint8_t { empty, whole, damaged };

struct ShardState {
  // Empty, with its storage allocated.
  static Result<std::shared_ptr<ShardState>> create(Blueprint blueprint,
                                                    const ShardOptions& options);
  static Shard wrap(std::shared_ptr<ShardState> state) { return Shard(std::move(state)); }
  static const ShardState& of(const Shard& shard) { return *shard.state_; }
  static std::shared_ptr<const ShardState> share(const Shard& shard) { return shard.state_; }
  // Of a usable shard. No update can begin while the result lives, and its end takes no lock.
  static Result<std::shared_ptr<const void>> lend(const Shard& shard);

  [[nodiscard]] std::map<std::string, TensorView> views() const;
  // Needs the mutex.
  Result<> check_usable() const;

  const Blueprint blueprint;
  const Storage storage;
  const int threads;

  // Guards the rest. Whoever reads the storage holds it shared, so no update can begin.
  mutable std::shared_mutex mutex{};
  Health health = Health::empty;
  bool updating = false;
  std::string version{};
  Owed owed{};
  std::atomic<int> offers = 0;
};

}  // namespace kvlane::weights
