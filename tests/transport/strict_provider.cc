#include "tests/transport/strict_provider.h"

#include <algorithm>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <random>

#include <gtest/gtest.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_rma.h>

#include "core/error.h"
#include "transport/fabric/domain.h"
#include "transport/hub.h"

namespace kvlane::test {
namespace {

using transport::fabric::Api;

constexpr std::size_t kQueueLength = 5;
constexpr std::size_t kMostRuns = 2;
constexpr std::uint64_t kMappedKeyBit = std::uint64_t{1} << 63;
constexpr int kScratch = 0x5C;

struct Endpoint;

struct Domain : fid_domain {
  bool raw = false;  // It is "cxi".
};

struct Region : fid_mr {
  std::span<std::byte> bytes;
  std::uint64_t access = 0;
  std::uint64_t id = 0;
  Endpoint* endpoint = nullptr;
  bool enabled = false;
};

struct Addresses : fid_av {
  std::uint64_t peer = 0;
};

struct Queue : fid_cq {
  Endpoint* endpoint = nullptr;
  std::deque<fi_cq_err_entry> entries;
};

struct Work {
  void* context;
  std::vector<iovec> here;
  std::vector<fi_rma_iov> there{};  // Empty unless it is a read.
};

struct Endpoint : fid_ep {
  Domain* domain = nullptr;
  Addresses* addresses = nullptr;
  Queue* queue = nullptr;
  std::uint64_t id = 0;
  bool enabled = false;
  std::vector<Work> transmits;
  std::vector<Work> receives;
  std::vector<std::string> inbox;
};

struct Wire {
  std::mutex mutex;
  std::mt19937 random{1};
  std::uint64_t last_id = 0;
  std::map<std::uint64_t, Endpoint*> endpoints;
  std::map<std::uint64_t, Region*> regions;
};

Wire& wire() {
  static Wire the;
  return the;
}

template <class T>
T take_any(std::vector<T>& items) {
  std::swap(items[wire().random() % items.size()], items.back());
  T item = std::move(items.back());
  items.pop_back();
  return item;
}

// Every object starts with its fid.
template <class T>
T& as(void* object) {
  return *static_cast<T*>(object);
}

template <class T>
int close_object(fid* handle) {
  const std::scoped_lock lock(wire().mutex);
  const std::unique_ptr<T> object(&as<T>(handle));
  if constexpr (std::is_same_v<T, Region>) wire().regions.erase(object->id);
  if constexpr (std::is_same_v<T, Queue>) {
    EXPECT_EQ(object->endpoint, nullptr) << "a queue was closed before its endpoint";
  }
  if constexpr (std::is_same_v<T, Endpoint>) {
    wire().endpoints.erase(object->id);
    if (object->queue != nullptr) object->queue->endpoint = nullptr;
    for (const auto& [id, region] : wire().regions)
      EXPECT_NE(region->endpoint, object.get()) << "an endpoint was closed before its region";
  }
  --StrictProvider::open_objects;
  return 0;
}

int bind(fid* handle, fid* to, std::uint64_t /*flags*/) {
  const std::scoped_lock lock(wire().mutex);
  if (handle->fclass == FI_CLASS_MR) as<Region>(handle).endpoint = &as<Endpoint>(to);
  if (to->fclass == FI_CLASS_AV) as<Endpoint>(handle).addresses = &as<Addresses>(to);
  if (to->fclass == FI_CLASS_CQ)
    (as<Endpoint>(handle).queue = &as<Queue>(to))->endpoint = &as<Endpoint>(handle);
  return 0;
}

int control(fid* handle, int command, void* argument) {
  const std::scoped_lock lock(wire().mutex);
  if (command == FI_ENABLE) {
    (handle->fclass == FI_CLASS_MR ? as<Region>(handle).enabled : as<Endpoint>(handle).enabled) =
        true;
  } else if (command == FI_GET_RAW_MR) {
    const auto& raw = as<struct fi_mr_raw_attr>(argument);
    std::memcpy(raw.raw_key, &as<Region>(handle).id, *raw.key_size = sizeof(std::uint64_t));
    *raw.base_addr = 0;
  } else if (command == FI_MAP_RAW_MR) {
    const auto& raw = as<struct fi_mr_map_raw>(argument);
    std::memcpy(raw.key, raw.raw_key, sizeof(std::uint64_t));
    *raw.key |= kMappedKeyBit;
    ++StrictProvider::open_objects;
  } else if (command == FI_UNMAP_KEY) {
    --StrictProvider::open_objects;
  } else {
    return -FI_ENOSYS;
  }
  return 0;
}

template <class T, class Handle>
T& open(Handle** handle, std::size_t kind) {
  static fi_ops ops{sizeof ops, close_object<T>, bind, control, nullptr, nullptr, nullptr};
  T& object = *new T{};
  object.fid = {kind, nullptr, &ops};
  *handle = &object;
  ++StrictProvider::open_objects;
  return object;
}

bool serves(const Region& region, const Endpoint& endpoint, const void* data, std::size_t bytes,
            std::uint64_t access) {
  const auto* begin = static_cast<const std::byte*>(data);
  return (region.access & access) != 0 && begin >= region.bytes.data() &&
         begin + bytes <= region.bytes.data() + region.bytes.size() &&
         (!endpoint.domain->raw || (region.endpoint == &endpoint && region.enabled));
}

std::size_t scratch_bytes(const Endpoint& endpoint) {
  return endpoint.domain->raw ? sizeof(fi_context) : sizeof(fi_context2);
}

ssize_t post(fid_ep* handle, Work work, void* const* descriptors, std::uint64_t access) {
  const std::scoped_lock lock(wire().mutex);
  auto& endpoint = as<Endpoint>(handle);
  std::vector<Work>& queue = access == FI_RECV ? endpoint.receives : endpoint.transmits;
  if (queue.size() == kQueueLength || wire().random() % 4 == 0) return -FI_EAGAIN;
  EXPECT_TRUE(endpoint.enabled);
  EXPECT_LE(work.here.size(), kMostRuns);
  for (const auto& [data, bytes] : work.here) {
    EXPECT_LE(bytes, transport::kMaxSlotBytes);
    EXPECT_TRUE(serves(as<Region>(*descriptors++), endpoint, data, bytes, access))
        << "a buffer lacks its registration";
  }
  std::memset(work.context, kScratch, scratch_bytes(endpoint));
  queue.push_back(std::move(work));
  return 0;
}

void complete(Endpoint& endpoint, const Work& work, std::size_t bytes, int error) {
  const std::string_view scratch(static_cast<char*>(work.context), scratch_bytes(endpoint));
  EXPECT_EQ(scratch.find_first_not_of(kScratch), scratch.npos) << "a context was written in flight";
  fi_cq_err_entry& entry = endpoint.queue->entries.emplace_back();
  entry.op_context = work.context;
  entry.len = bytes;
  entry.err = error;
}

int transmit(const Endpoint& endpoint, const Work& work) {
  const auto peer = wire().endpoints.find(endpoint.addresses->peer);
  if (peer == wire().endpoints.end()) return FI_ECONNRESET;
  if (work.there.empty())
    peer->second->inbox.emplace_back(static_cast<char*>(work.here[0].iov_base),
                                     work.here[0].iov_len);
  for (std::size_t i = 0; const auto& [address, bytes, key] : work.there) {
    if (StrictProvider::reads_to_fail > 0) {
      --StrictProvider::reads_to_fail;
      return FI_EIO;
    }
    const auto found = wire().regions.find(endpoint.domain->raw ? key ^ kMappedKeyBit : key);
    if (found == wire().regions.end()) return FI_EACCES;
    const std::byte* from = endpoint.domain->raw ? found->second->bytes.data() + address
                                                 : std::bit_cast<std::byte*>(address);
    if (!serves(*found->second, *peer->second, from, bytes, FI_REMOTE_READ)) return FI_EACCES;
    StrictProvider::copy(work.here[i++].iov_base, from, bytes);
  }
  return 0;
}

ssize_t read_queue(fid_cq* handle, void* out, std::size_t /*count*/) {
  const std::scoped_lock lock(wire().mutex);
  auto& queue = as<Queue>(handle);
  Endpoint& endpoint = *queue.endpoint;
  if (!endpoint.transmits.empty() && wire().random() % 2 == 0) {
    const Work work = take_any(endpoint.transmits);
    complete(endpoint, work, 0, transmit(endpoint, work));
  }
  if (!endpoint.inbox.empty() && !endpoint.receives.empty()) {
    const Work work = take_any(endpoint.receives);
    const std::string message = take_any(endpoint.inbox);
    complete(endpoint, work,
             message.copy(static_cast<char*>(work.here[0].iov_base), work.here[0].iov_len), 0);
  }
  if (queue.entries.empty()) return -FI_EAGAIN;
  if (queue.entries.front().err != 0) return -FI_EAVAIL;
  as<fi_cq_msg_entry>(out) = {queue.entries.front().op_context, 0, queue.entries.front().len};
  queue.entries.pop_front();
  return 1;
}

int open_queue(fid_domain* /*domain*/, fi_cq_attr* attributes, fid_cq** handle, void* /*context*/) {
  if (attributes->wait_obj != FI_WAIT_NONE) return -FI_ENOSYS;
  static fi_ops_cq ops = [] {
    fi_ops_cq table{};
    table.read = read_queue;
    table.readerr = [](fid_cq* queue, fi_cq_err_entry* entry, std::uint64_t) -> ssize_t {
      *entry = as<Queue>(queue).entries.front();
      as<Queue>(queue).entries.pop_front();
      return 1;
    };
    return table;
  }();
  open<Queue>(handle, FI_CLASS_CQ).ops = &ops;
  return 0;
}

int open_addresses(fid_domain* /*domain*/, fi_av_attr* /*attributes*/, fid_av** handle,
                   void* /*context*/) {
  static fi_ops_av ops = [] {
    fi_ops_av table{};
    table.insert = [](fid_av* av, const void* name, auto, fi_addr_t* address, auto, auto) {
      std::memcpy(&as<Addresses>(av).peer, name, sizeof(std::uint64_t));
      *address = 0;
      return 1;
    };
    return table;
  }();
  open<Addresses>(handle, FI_CLASS_AV).ops = &ops;
  return 0;
}

int open_endpoint(fid_domain* domain, fi_info* /*info*/, fid_ep** handle, void* /*context*/) {
  static auto [names, messages, reads] = [] {
    std::tuple<fi_ops_cm, fi_ops_msg, fi_ops_rma> tables{};
    get<0>(tables).getname = [](fid* ep, void* name, std::size_t* bytes) {
      std::memcpy(name, &as<Endpoint>(ep).id, *bytes = sizeof(std::uint64_t));
      return 0;
    };
    get<1>(tables).recv = [](fid_ep* ep, void* data, auto bytes, void* desc, auto, void* context) {
      return post(ep, {context, {{data, bytes}}}, &desc, FI_RECV);
    };
    get<1>(tables).send = [](fid_ep* ep, const void* data, auto bytes, void* desc, auto,
                             void* context) {
      return post(ep, {context, {{const_cast<void*>(data), bytes}}}, &desc, FI_SEND);
    };
    get<2>(tables).readmsg = [](fid_ep* ep, const fi_msg_rma* m, std::uint64_t) {
      return post(ep,
                  {m->context,
                   {m->msg_iov, m->msg_iov + m->iov_count},
                   {m->rma_iov, m->rma_iov + m->rma_iov_count}},
                  m->desc, FI_READ);
    };
    return tables;
  }();
  const std::scoped_lock lock(wire().mutex);
  auto& endpoint = open<Endpoint>(handle, FI_CLASS_EP);
  std::tie(endpoint.cm, endpoint.msg, endpoint.rma) = std::tuple(&names, &messages, &reads);
  static fi_ops_ep no_options = [] {
    fi_ops_ep table{};
    table.getopt = [](auto...) { return -FI_ENOPROTOOPT; };
    table.setopt = [](auto...) { return -FI_ENOPROTOOPT; };
    return table;
  }();
  endpoint.ops = &no_options;
  endpoint.domain = &as<Domain>(domain);
  wire().endpoints[endpoint.id = ++wire().last_id] = &endpoint;
  return 0;
}

int register_memory(fid* domain, const fi_mr_attr* attributes, std::uint64_t /*flags*/,
                    fid_mr** handle) {
  if (attributes->iface == FI_HMEM_CUDA && !StrictProvider::reaches_gpus) return -FI_EFAULT;
  ++StrictProvider::regions;
  const std::scoped_lock lock(wire().mutex);
  auto& region = open<Region>(handle, FI_CLASS_MR);
  region.bytes = {static_cast<std::byte*>(attributes->mr_iov->iov_base),
                  attributes->mr_iov->iov_len};
  region.access = attributes->access;
  EXPECT_EQ(region.access & FI_REMOTE_WRITE, 0U);
  wire().regions[region.id = ++wire().last_id] = &region;
  region.mem_desc = &region;
  region.key = as<Domain>(domain).raw ? FI_KEY_NOTAVAIL : region.id;
  if (attributes->iface == FI_HMEM_CUDA) ++StrictProvider::gpu_regions;
  return 0;
}

int open_domain(fid_fabric* /*fabric*/, fi_info* info, fid_domain** handle, void* /*context*/) {
  static auto [objects, memory] = [] {
    std::pair<fi_ops_domain, fi_ops_mr> tables{};
    tables.first.av_open = open_addresses;
    tables.first.cq_open = open_queue;
    tables.first.endpoint = open_endpoint;
    tables.second.regattr = register_memory;
    return tables;
  }();
  auto& domain = open<Domain>(handle, FI_CLASS_DOMAIN);
  domain.ops = &objects;
  domain.mr = &memory;
  domain.raw = (info->domain_attr->mr_mode & FI_MR_RAW) != 0;
  return 0;
}

int open_fabric(fi_fabric_attr* /*attributes*/, fid_fabric** handle, void* /*context*/) {
  static fi_ops_fabric ops = [] {
    fi_ops_fabric table{};
    table.domain = open_domain;
    return table;
  }();
  open<fid_fabric>(handle, FI_CLASS_FABRIC).ops = &ops;
  return 0;
}

int list(std::uint32_t /*version*/, const char* /*node*/, const char* /*service*/,
         std::uint64_t /*flags*/, const fi_info* hints, fi_info** first) {
  *first = nullptr;
  if (hints->ep_attr->type != FI_EP_RDM) return -FI_ENODATA;
  for (const auto& [name, card] : {std::pair{"efa", "second"},
                                   {"efa", "strict"},
                                   {"cxi", "second"},
                                   {"cxi", "strict"},
                                   {"verbs", "second"},
                                   {"verbs", "strict"}}) {
    const bool raw = name == std::string_view("cxi");
    fi_info& info = *Api::load().value()->dupinfo(hints);
    info.next = *first;
    *first = &info;
    info.mode = raw ? FI_CONTEXT : FI_CONTEXT2;
    int& needs = info.domain_attr->mr_mode;
    needs = FI_MR_LOCAL | FI_MR_HMEM |
            (raw ? FI_MR_ENDPOINT | FI_MR_RAW : FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY);
    EXPECT_EQ(info.mode & ~hints->mode, 0U);
    EXPECT_EQ(needs & ~hints->domain_attr->mr_mode, 0);
    EXPECT_EQ(hints->tx_attr->msg_order | hints->rx_attr->msg_order, 0U);
    info.fabric_attr->prov_name = strdup(name);
    info.domain_attr->ep_cnt = kEfaQueuePairs;
    info.fabric_attr->name = strdup("strict");
    info.domain_attr->name = strdup(card);
    info.ep_attr->max_msg_size = transport::kMaxSlotBytes;
    info.tx_attr->size = info.rx_attr->size = kQueueLength;
    info.tx_attr->iov_limit = info.tx_attr->rma_iov_limit = kMostRuns;
  }
  return 0;
}

}  // namespace

Result<std::unique_ptr<transport::Transport>> make_strict_transport(transport::Options options) {
  static const Api api = [] {
    Api strict = *Api::load().value();
    strict.getinfo = list;
    strict.fabric = open_fabric;
    return strict;
  }();
  if (options.devices.empty()) options.devices = {"strict"};
  return transport::make_hub({transport::fabric::library(api)}, options);
}

}  // namespace kvlane::test
