// One enabled libfabric endpoint, with its own completion queue and one peer.
#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>

#include <rdma/fi_endpoint.h>

#include "core/fork.h"
#include "transport/fabric/domain.h"

namespace kvlane::transport::fabric {

// It never has more posted than these, or than its provider allows. verbs can't tell when a
// completion queue overflows.
inline constexpr std::size_t kMostSends = 128;
inline constexpr std::size_t kMostReceives = 2 * kMaxWindowSlots;

class Port {
 public:
  static Result<std::unique_ptr<Port>> open(std::shared_ptr<Domain> domain, PortRange range,
                                            bool has_gpu);
  Port(const Port&) = delete;
  Port& operator=(const Port&) = delete;
  // Ends all operations, without their completions.
  ~Port();

  [[nodiscard]] fid_ep* endpoint() const { return objects_->endpoint.get(); }
  [[nodiscard]] fid_cq* queue() const { return objects_->queue.get(); }
  // Negative if the provider has none.
  [[nodiscard]] int descriptor() const { return descriptor_; }
  // Whether it is safe to sleep on that.
  [[nodiscard]] bool arm() const;
  [[nodiscard]] bool reads_in_hardware() const;
  // Without that, EFA would take a GPU's memory all the same, and copy it by the CPU.
  [[nodiscard]] bool reaches_gpu() const { return reaches_gpu_; }

  [[nodiscard]] std::string address() const;
  Result<> connect(std::string_view address);
  [[nodiscard]] fi_addr_t peer() const { return peer_; }
  // To be called once any operation has succeeded.
  void heard_from_peer();
  [[nodiscard]] bool has_heard() const { return heard_; }
  // Shuts down its TCP connections and accepts no more. Returns whether it has such.
  bool cut() const;

 private:
  struct Objects {
    std::shared_ptr<Domain> domain;
    Owned<fid_av> addresses{};
    Owned<fid_cq> queue{};
    Owned<fid_ep> endpoint{};
  };

  Port() = default;

  [[nodiscard]] const Provider& provider() const { return objects_->domain->provider(); }
  [[nodiscard]] bool is_shm() const { return provider().core() == "shm"; }
  int enable(std::uint16_t port);
  Result<> read_name();
  [[nodiscard]] bool is_latest_dialer() const;  // It needs the process's tables locked.
  // Of the shm endpoints in this process: with `objects` adds one, and otherwise finds one.
  static std::shared_ptr<Objects> local_shm(const std::string& name,
                                            const std::shared_ptr<Objects>& objects);

  ParentOnlySockets listening_;
  ParentOnlySockets dialed_;
  std::shared_ptr<Objects> objects_;
  // shm uses the memory of a peer in its own process without mapping it, so that must stay open.
  std::shared_ptr<Objects> local_peer_;
  int descriptor_ = -1;
  std::string name_;
  std::string peer_name_;
  fi_addr_t peer_ = FI_ADDR_NOTAVAIL;
  bool heard_ = false;
  bool reaches_gpu_ = false;
};

}  // namespace kvlane::transport::fabric
