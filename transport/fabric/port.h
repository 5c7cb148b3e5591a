// A link's libfabric endpoint, with its own completion queue and one peer.
//
// On tcp and verbs it is a connection. Those providers have datagrams only by way of a layer that
// takes tens of MiB for each endpoint, is set up by variables of the whole process, and on verbs
// uses freed memory when a peer leaves.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include <rdma/fi_endpoint.h>

#include "transport/fabric/domain.h"

namespace kvlane::transport::fabric {

// It never has more posted than these, or than its provider allows. verbs can't tell when a
// completion queue overflows.
inline constexpr std::size_t kMostSends = 128;
inline constexpr std::size_t kMostReceives = 64;

struct PortSetting {
  std::shared_ptr<Domain> domain;
  PortRange range;
  bool has_gpu;
  bool sender;
};

class Port {
 public:
  Port(const Port&) = delete;
  Port& operator=(const Port&) = delete;
  // Ends all operations, without their completions.
  virtual ~Port() { --domain_->ports; }

  // For the set-up loop.

  [[nodiscard]] virtual std::string address() const = 0;
  virtual Result<> connect(std::string_view address) = 0;
  // After connect, until it returns true. Nothing else may use the port meanwhile.
  virtual Result<bool> establish() = 0;
  // Makes its operations end, where closing under them isn't safe. Returns whether it has.
  virtual bool cut(bool has_reads) = 0;

  // Null until it is established, unless it needs no connection.
  [[nodiscard]] virtual fid_ep* endpoint() const = 0;
  // On which chunks are sent. It has the same queue.
  [[nodiscard]] virtual fid_ep* chunk_endpoint() const { return endpoint(); }
  [[nodiscard]] virtual fid_cq* queue() const = 0;
  [[nodiscard]] virtual fi_addr_t peer() const { return FI_ADDR_UNSPEC; }
  // To be called once any operation has succeeded.
  virtual void heard_from_peer() {}
  // If not, a connection within the provider may be half made, and need polls.
  [[nodiscard]] virtual bool is_settled() const { return true; }
  [[nodiscard]] virtual bool reads_in_hardware() const { return provider().is_hardware(); }
  // Without that, EFA would take a GPU's memory all the same, and copy it by the CPU.
  [[nodiscard]] bool reaches_gpu() const { return reaches_gpu_; }

  // Negative if the provider has none.
  [[nodiscard]] int descriptor() const { return descriptor_; }
  // Whether it is safe to sleep on that.
  [[nodiscard]] bool arm() const;

 protected:
  explicit Port(const PortSetting& setting)
      : domain_(setting.domain), reaches_gpu_(setting.has_gpu) {
    ++domain_->ports;
  }

  [[nodiscard]] const Provider& provider() const { return domain_->provider(); }
  // With short queues, since some providers allocate buffers for whole ones.
  [[nodiscard]] Info copy_info(const fi_info& info) const;
  // Calls `open` with a port of the range, or with 0, until libfabric's code says that it was free.
  Result<> take_port(PortRange range, const std::function<int(std::uint16_t)>& open) const;
  int open_queue(Owned<fid_cq>& queue, fi_wait_obj wait) const;
  Result<std::string> name_of(fid& object) const;

  [[nodiscard]] std::string encode(const std::string& name, std::uint64_t token) const;
  // The peer's name, which must be as long as ours, and its token.
  Result<std::pair<std::string, std::uint64_t>> decode(std::string_view address,
                                                       std::size_t name_bytes) const;

  std::shared_ptr<Domain> domain_;
  int descriptor_ = -1;
  bool reaches_gpu_;
};

Result<std::unique_ptr<Port>> open_connected_port(const PortSetting& setting);
Result<std::unique_ptr<Port>> open_datagram_port(const PortSetting& setting);

}  // namespace kvlane::transport::fabric
