// A busy TCP link's second connection, on which chunks leave without being copied into the kernel.
//
// That copy, and clearing the pages for it, is most of what a sender does, and neither library can
// do without it. The kernel reads a slot until its chunk has arrived, even if the link has gone by
// then. So the slots are one link's own, and no other peer's bytes ever lie in them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <utility>

#include "core/fork.h"
#include "memory/file_buffer.h"
#include "transport/endpoint.h"

namespace kvlane::transport {

// Either end. It is made and destroyed on the set-up loop, and runs on its link's loop in between.
// A connection that never comes about costs nothing, and one that is lost later fails the link.
class Bypass : protected Loop::Watcher {
 public:
  static constexpr std::uint32_t kSlots = 4;

  Bypass(const Bypass&) = delete;
  Bypass& operator=(const Bypass&) = delete;
  virtual ~Bypass() { stop(); }

  virtual void start(Loop& loop) = 0;
  void stop();
  [[nodiscard]] bool connected() const { return connected_; }

 protected:
  Bypass(Endpoint& link, std::uint64_t token) : link_(link), token_(token) {}

  // To the address of the interface that the link's route names.
  Result<> bind_socket(const std::string& route);
  void watch(Loop& loop, std::uint32_t events);
  // After a call on the socket that has moved no bytes.
  void check(ssize_t result);

  Endpoint& link_;
  std::uint64_t token_;
  ParentOnlySockets parents_;
  Descriptor socket_;
  Loop* loop_ = nullptr;
  bool connected_ = false;
};

// It listens, and takes the first caller who has the token. Its thread must block SIGPIPE.
class BypassSender final : public Bypass {
 public:
  static Result<std::unique_ptr<BypassSender>> open(Endpoint& link, const std::string& route,
                                                    std::uint64_t token, Staging& staging);

  // What tells the receiver where to call.
  [[nodiscard]] const Signal& invitation() const { return invitation_; }
  void start(Loop& loop) override;

  [[nodiscard]] std::span<std::byte> slot(std::uint32_t index) const;
  // The slot must stay as it is until its credit has come.
  void send(const Signal& chunk);

 private:
  BypassSender(Endpoint& link, std::uint64_t token, FileBuffer slots)
      : Bypass(link, token), slots_(std::move(slots)) {}

  void on_ready() override;
  void accept_caller();
  Result<> open_pipe();

  FileBuffer slots_;
  std::shared_ptr<void> budget_;
  Signal invitation_{};
  std::deque<std::pair<off_t, off_t>> unsent_;  // Ranges of the file.
  // The file's pages pass through it. sendfile has a pipe too, but only one of 64 KiB.
  Descriptor pipe_in_;
  Descriptor pipe_out_;
  std::size_t piped_bytes_ = 0;
};

class BypassReceiver final : public Bypass {
 public:
  // The chunk's bytes are valid during the call only.
  using OnChunk = std::function<void(const Signal&, std::span<std::byte>)>;

  static Result<std::unique_ptr<BypassReceiver>> open(Endpoint& link, const std::string& route,
                                                      std::uint64_t token, const Signal& invitation,
                                                      OnChunk on_chunk);

  void start(Loop& loop) override;

 private:
  BypassReceiver(Endpoint& link, std::uint64_t token, HostBuffer room, OnChunk on_chunk)
      : Bypass(link, token), room_(std::move(room)), on_chunk_(std::move(on_chunk)) {}

  void on_ready() override;
  void send_token();
  void receive();
  // Returns whether all of it is there.
  bool fill(std::span<std::byte> bytes, std::size_t& filled);

  HostBuffer room_;
  OnChunk on_chunk_;
  Signal signal_{};
  std::size_t signal_bytes_ = 0;  // How much of each has come.
  std::size_t chunk_bytes_ = 0;
  int waking_bytes_ = 1;
};

}  // namespace kvlane::transport
