// libfabric's ports by themselves: which sockets a cut ends, and what a key lets a peer do.
#include "transport/fabric/port.h"

#include <netinet/in.h>
#include <sys/socket.h>

#include <rdma/fi_rma.h>

#include "core/descriptor.h"
#include "tests/transport/conformance.h"
#include "transport/fabric/sockets.h"

namespace kvlane::test {
namespace {

namespace fabric = transport::fabric;
using transport::LinkMemory;

std::shared_ptr<fabric::Domain> open_domain(const transport::Options& options) {
  const fabric::Api& api = *must(fabric::Api::load());
  return must(fabric::Domain::open(api, must(fabric::choose_provider(api, options))));
}

// The two ends of a link.
struct Ports {
  explicit Ports(const std::shared_ptr<fabric::Domain>& domain)
      : sender(must(fabric::open_connected_port({domain, {}, false, /*sender=*/true}))),
        receiver(must(fabric::open_connected_port({domain, {}, false, /*sender=*/false}))) {
    must(receiver->connect(sender->address()));
    for (std::array<bool, 2> up{}; !(up[0] && up[1]);)
      up = {up[0] || must(sender->establish()), up[1] || must(receiver->establish())};
  }

  // Whether the receiver's one operation succeeds. `code` is what posting it returned.
  [[nodiscard]] bool completes(ssize_t code) const {
    for (const auto end = Clock::now() + 30s; code == 0 && Clock::now() < end;) {
      fi_cq_msg_entry entry{};
      fi_cq_read(sender->queue(), &entry, 1);
      const ssize_t count = fi_cq_read(receiver->queue(), &entry, 1);
      if (count != -FI_EAGAIN) return count == 1;
    }
    EXPECT_NE(code, 0) << "the operation never ended";
    return false;
  }

  std::unique_ptr<fabric::Port> sender;
  std::unique_ptr<fabric::Port> receiver;
};

// Eight bytes that are registered, and that one port reads from or writes to another.
struct Word {
  Word(const fabric::Domain& domain, std::uint64_t first_value, LinkMemory::Kind kind)
      : value(first_value),
        memory(std::as_writable_bytes(std::span(&value, 1)), {}, kind),
        region(must(domain.register_memory(memory, nullptr))),
        key(must(domain.import_key(must(domain.export_key(*region, memory))))) {}

  [[nodiscard]] bool read(const Ports& ports, const Word& there) {
    return ports.completes(fi_read(ports.receiver->endpoint(), &value, sizeof value,
                                   fi_mr_desc(region.get()), 0, there.place(), there.key.key,
                                   &context));
  }
  [[nodiscard]] bool write(const Ports& ports, const Word& there) {
    return ports.completes(fi_write(ports.receiver->endpoint(), &value, sizeof value,
                                    fi_mr_desc(region.get()), 0, there.place(), there.key.key,
                                    &context));
  }
  [[nodiscard]] std::uint64_t place() const {
    return reinterpret_cast<std::uintptr_t>(&value) - key.origin;
  }

  std::uint64_t value;
  LinkMemory memory;
  fabric::Owned<fid_mr> region;
  fabric::RemoteKey key;
  fi_context2 context{};
};

TEST(Libraries, OnVerbsAKeyOnlyReadsACacheAndOpensNoStaging) {
  if (rdma_cards().empty()) GTEST_SKIP() << "it needs an RDMA card; run ./dev test rdma";
  const auto domain = open_domain({.loopback_only = false, .devices = {rdma_cards().front()}});
  Word own(*domain, 1, LinkMemory::Kind::staging);
  const Word cache(*domain, 2, LinkMemory::Kind::cache);
  const Word staging(*domain, 3, LinkMemory::Kind::staging);
  // A refusal ends its connection, so each try has a new one.
  EXPECT_FALSE(own.write(Ports(domain), cache));
  EXPECT_FALSE(own.write(Ports(domain), staging));
  EXPECT_FALSE(own.read(Ports(domain), staging));
  EXPECT_EQ(std::tuple(own.value, cache.value, staging.value), std::tuple(1, 2, 3));
  EXPECT_TRUE(own.read(Ports(domain), cache));
  EXPECT_EQ(own.value, 2U);
}

TEST(Cut, EndsItsOwnConnectionAndNotItsNeighbour) {
  const auto domain = open_domain({.provider = "tcp"});
  Word own(*domain, 1, LinkMemory::Kind::staging);
  const Word cache(*domain, 2, LinkMemory::Kind::cache);
  const Ports cut(domain);
  const Ports neighbour(domain);
  EXPECT_FALSE(cut.receiver->cut(/*has_reads=*/false));
  EXPECT_TRUE(own.read(cut, cache));
  EXPECT_TRUE(cut.receiver->cut(/*has_reads=*/true));
  EXPECT_FALSE(own.read(cut, cache));
  EXPECT_TRUE(own.read(neighbour, cache));
}

// It listens on loopback, which a socket that is shut down no longer does.
struct Listener {
  Listener() {
    sockaddr_in address{AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {}};
    socklen_t bytes = sizeof address;
    EXPECT_EQ(bind(socket.get(), reinterpret_cast<sockaddr*>(&address), bytes), 0);
    EXPECT_EQ(listen(socket.get(), 1), 0);
    EXPECT_EQ(getsockname(socket.get(), reinterpret_cast<sockaddr*>(&address), &bytes), 0);
    name.assign(reinterpret_cast<const char*>(&address), bytes);
  }

  [[nodiscard]] bool listens() const {
    int yes = 0;
    socklen_t bytes = sizeof yes;
    return getsockopt(socket.get(), SOL_SOCKET, SO_ACCEPTCONN, &yes, &bytes) == 0 && yes != 0;
  }

  Descriptor socket{::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)};
  std::string name;
};

// The filter stands for another thread, which closes the socket just after any look at it.
TEST(Cut, SparesAStrangerThatHasTakenTheSocketsNumber) {
  for (const int looks_before : {1, 2}) {
    const Listener ours;
    const Listener stranger;
    int looks = 0;
    fabric::cut_sockets([&](const std::string& here, const std::string& /*there*/) {
      if (here != ours.name) return false;
      if (++looks == looks_before) dup2(stranger.socket.get(), ours.socket.get());
      return true;
    });
    EXPECT_EQ(looks, looks_before);
    EXPECT_TRUE(stranger.listens());
  }
  const Listener ours;
  fabric::cut_sockets([&](const auto& here, const auto& /*there*/) { return here == ours.name; });
  EXPECT_FALSE(ours.listens());
}

}  // namespace
}  // namespace kvlane::test
