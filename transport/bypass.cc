#include "transport/bypass.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <sys/epoll.h>

#include <algorithm>
#include <array>
#include <cerrno>

#include "core/error.h"
#include "transport/interfaces.h"

namespace kvlane::transport {
namespace {

// In the file, each slot follows a line that ends with the chunk's signal.
constexpr std::size_t kLineBytes = 64;
constexpr std::size_t kStrideBytes = kLineBytes + kSlotBytes;

bool turn_on(int socket, int option) {
  const int on = 1;
  return setsockopt(socket, IPPROTO_TCP, option, &on, sizeof on) == 0;
}

sockaddr* as_generic(sockaddr_in& address) { return reinterpret_cast<sockaddr*>(&address); }

}  // namespace

Result<> Bypass::bind_socket(const std::string& route) {
  KVLANE_TRY(check_spare_descriptors());
  const std::string host = address_of_interface(route.substr(route.find('/') + 1));
  sockaddr_in address{};
  address.sin_family = AF_INET;
  if (inet_pton(AF_INET, host.c_str(), &address.sin_addr) != 1)
    return fail(ErrorKind::unsupported, "{} has no IPv4 address", route);
  socket_ = Descriptor(socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (socket_ && bind(socket_.get(), as_generic(address), sizeof address) == 0) return {};
  return errno_error("can't open a socket");
}

void Bypass::watch(Loop& loop, std::uint32_t events) {
  if (const auto watched = loop.watch(socket_.get(), events, *this); !watched)
    return link_.fail(watched.error());
  loop_ = &loop;
}

void Bypass::stop() {
  if (loop_ != nullptr) std::exchange(loop_, nullptr)->unwatch(socket_.get());
}

void Bypass::check(ssize_t result) {
  if (result < 0 && errno == EAGAIN) return;
  if (result == 0) errno = ECONNRESET;
  link_.fail({ErrorKind::peer_lost, errno_error("the link failed").message});
}

Result<std::unique_ptr<BypassSender>> BypassSender::open(Endpoint& link, const std::string& route,
                                                         std::uint64_t token, Staging& staging) {
  if (staging.long_ring_bytes() < kSlots * kSlotBytes)
    return Error{ErrorKind::exhausted, "other links have its share of staging_bytes"};
  KVLANE_ASSIGN(FileBuffer slots, FileBuffer::allocate(kSlots * kStrideBytes));
  std::unique_ptr<BypassSender> bypass(new BypassSender(link, token, std::move(slots)));
  bypass->budget_ = staging.reserve_ring(kSlots * kSlotBytes);
  KVLANE_TRY(bypass->bind_socket(route));
  KVLANE_TRY(bypass->open_pipe());
  const int listener = bypass->socket_.get();
  sockaddr_in address{};
  socklen_t bytes = sizeof address;
  // A caller is accepted once it has sent something, so a silent one is never waited for.
  if (!turn_on(listener, TCP_DEFER_ACCEPT) || !turn_on(listener, TCP_NODELAY) ||
      listen(listener, 8) != 0 || getsockname(listener, as_generic(address), &bytes) != 0)
    return errno_error("can't listen");
  bypass->parents_ = {SocketAddress::of(&address, bytes), std::nullopt};
  bypass->invitation_ = {Signal::Type::bypass, ntohl(address.sin_addr.s_addr),
                         ntohs(address.sin_port)};
  return bypass;
}

Result<> BypassSender::open_pipe() {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) return errno_error("can't make a pipe");
  pipe_out_ = Descriptor(ends[0]);
  pipe_in_ = Descriptor(ends[1]);
  fcntl(ends[1], F_SETPIPE_SZ, 2 * kSlotBytes);  // A user who is over the limit keeps a short one.
  return {};
}

void BypassSender::start(Loop& loop) { watch(loop, EPOLLIN); }

std::span<std::byte> BypassSender::slot(std::uint32_t index) const {
  return slots_.bytes().subspan(index * kStrideBytes + kLineBytes, kSlotBytes);
}

void BypassSender::send(const Signal& chunk) {
  const std::span header = chunk.bytes();
  const std::size_t begin = chunk.slot * kStrideBytes + kLineBytes - header.size();
  std::ranges::copy(header, slots_.bytes().subspan(begin).begin());
  unsent_.emplace_back(begin, begin + header.size() + chunk.value);
  on_ready();
}

void BypassSender::on_ready() {
  if (!link_.usable()) return stop();
  if (!connected_) return accept_caller();
  while (piped_bytes_ != 0 || !unsent_.empty()) {
    if (piped_bytes_ == 0) {
      auto& [at, end] = unsent_.front();
      const ssize_t piped = splice(slots_.file(), &at, pipe_in_.get(), nullptr, end - at, 0);
      if (piped <= 0) return check(piped);
      piped_bytes_ = piped;
      if (at == end) unsent_.pop_front();
    }
    const ssize_t sent = splice(pipe_out_.get(), nullptr, socket_.get(), nullptr, piped_bytes_, 0);
    if (sent <= 0) return check(sent);
    piped_bytes_ -= sent;
  }
}

void BypassSender::accept_caller() {
  Descriptor caller(accept4(socket_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
  if (!caller && errno != EAGAIN) return stop();
  std::uint64_t token = 0;
  if (recv(caller.get(), &token, sizeof token, 0) != sizeof token || token != token_) return;
  Loop& loop = *loop_;
  stop();
  socket_ = std::move(caller);
  connected_ = true;
  watch(loop, EPOLLOUT | EPOLLET);
}

Result<std::unique_ptr<BypassReceiver>> BypassReceiver::open(Endpoint& link,
                                                             const std::string& route,
                                                             std::uint64_t token,
                                                             const Signal& invitation,
                                                             OnChunk on_chunk) {
  KVLANE_ASSIGN(HostBuffer room, HostBuffer::allocate(kSlotBytes));
  std::unique_ptr<BypassReceiver> bypass(
      new BypassReceiver(link, token, std::move(room), std::move(on_chunk)));
  // From loopback's address, the call can't leave this host.
  KVLANE_TRY(bypass->bind_socket(route));
  sockaddr_in address{};
  address.sin_family = AF_INET;
  address.sin_addr.s_addr = htonl(invitation.slot);
  address.sin_port = htons(static_cast<std::uint16_t>(invitation.value));
  bypass->parents_ = {std::nullopt, SocketAddress::of(&address, sizeof address)};
  if (connect(bypass->socket_.get(), as_generic(address), sizeof address) != 0 &&
      errno != EINPROGRESS)
    return errno_error("can't connect");
  return bypass;
}

void BypassReceiver::start(Loop& loop) { watch(loop, EPOLLOUT); }

void BypassReceiver::on_ready() {
  if (!link_.usable()) return stop();
  if (!connected_) return send_token();
  receive();
  // To be told of every packet costs both ends time.
  const std::size_t missing = chunk_bytes_ == 0 ? 1 : signal_.value - chunk_bytes_;
  const auto bytes = static_cast<int>(std::min(missing, kSlotBytes / 2));
  if (std::exchange(waking_bytes_, bytes) != bytes)
    setsockopt(socket_.get(), SOL_SOCKET, SO_RCVLOWAT, &bytes, sizeof bytes);
}

void BypassReceiver::receive() {
  const std::span header =
      std::as_writable_bytes(std::span(&signal_, 1)).first(Signal().bytes().size());
  if (!fill(header, signal_bytes_)) return;
  if (signal_.type != Signal::Type::chunk || signal_.value > kSlotBytes)
    return link_.fail({ErrorKind::corrupt, "the peer sent a chunk outside its window"});
  const std::span chunk = room_.bytes().first(signal_.value);
  if (!fill(chunk, chunk_bytes_)) return;
  signal_bytes_ = chunk_bytes_ = 0;
  on_chunk_(signal_, chunk);
}

void BypassReceiver::send_token() {
  Loop& loop = *loop_;
  stop();
  connected_ = ::send(socket_.get(), &token_, sizeof token_, MSG_NOSIGNAL) == sizeof token_;
  if (connected_) watch(loop, EPOLLIN);
}

bool BypassReceiver::fill(std::span<std::byte> bytes, std::size_t& filled) {
  if (filled == bytes.size()) return true;
  const ssize_t got = recv(socket_.get(), &bytes[filled], bytes.size() - filled, 0);
  if (got <= 0) {
    check(got);
    return false;
  }
  filled += got;
  return filled == bytes.size();
}

}  // namespace kvlane::transport
