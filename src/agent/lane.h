// A thread that moves KV: it gives the channels of its links their turns, and never blocks.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <thread>
#include <vector>

#include "agent/channel/channel.h"
#include "agent/channel/parcel_copier.h"

namespace kvlane {

// Its methods are for any thread.
class Lane {
 public:
  // It keeps to those of `cpus` that the process may use, if there are any.
  static Result<std::unique_ptr<Lane>> start(const LocalCache& cache, transport::Loop& setup_loop,
                                             std::int64_t number, std::vector<int> cpus);
  Lane(const Lane&) = delete;
  Lane& operator=(const Lane&) = delete;
  ~Lane() = default;

  // For a channel that this lane is to adopt.
  [[nodiscard]] std::shared_ptr<Copier> make_copier(Packers& packers) const;
  void adopt(protocol::LinkId link, std::unique_ptr<Channel> channel);
  void wake(protocol::LinkId link);
  // Its channel goes to the set-up loop once its copies have ended, and ends there.
  void drop(protocol::LinkId link);
  // Drops all, and returns when the thread has ended.
  void stop();

 private:
  struct Entry {
    std::shared_ptr<Channel> channel;
    std::int64_t turns = 0;  // Taken since all channels were last idle.
  };

  Lane(const LocalCache& cache, transport::Loop& setup_loop, std::unique_ptr<transport::Loop> loop)
      : cache_(cache), setup_loop_(setup_loop), loop_(std::move(loop)) {}

  void run();
  bool give_turns();
  void close(Entry& entry);
  void retire_idle();

  const LocalCache& cache_;
  transport::Loop& setup_loop_;
  std::unique_ptr<transport::Loop> loop_;
  std::shared_ptr<Copier> gpu_copier_;
  std::thread thread_;

  // The thread's own.
  std::map<protocol::LinkId, Entry> channels_;
  std::vector<Entry*> waiting_;  // Scratch for give_turns.
  std::vector<std::shared_ptr<Channel>> closing_;
  bool stopping_ = false;
};

}  // namespace kvlane
