// All that moves KV: the transport, the lanes, and a thread that sets links up and tears them down.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <thread>
#include <variant>
#include <vector>

#include "agent/channel/parcel_copier.h"
#include "agent/lane.h"
#include "agent/lane_plan.h"
#include "agent/metrics.h"
#include "protocol/node.h"
#include "transport/card_watch.h"

namespace kvlane {

class DataPath final : private NodeCalls {
 public:
  // Runs an event on the node under its lock, and carries out the actions.
  using Step = std::function<void(const std::function<void(protocol::Node&, protocol::Time)>&)>;
  // Tests put faults into a channel's copier with it.
  using CopierFilter = std::function<std::shared_ptr<Copier>(std::shared_ptr<Copier>)>;

  DataPath(const LocalCache& cache, std::unique_ptr<transport::Transport> transport, LanePlan plan,
           Metrics& metrics, Step step, CopierFilter filter)
      : cache_(cache),
        transport_(std::move(transport)),
        plan_(plan),
        metrics_(metrics),
        step_(std::move(step)),
        filter_(std::move(filter)) {}

  Result<> start();
  // Returns once the threads have ended, and the links and their reads are gone.
  void stop();
  [[nodiscard]] const std::vector<transport::Card>& cards() const { return transport_->cards(); }
  [[nodiscard]] std::size_t staging_bytes() const { return transport_->staging_bytes(); }

  // The node's actions, under its lock. They only queue the work.
  void carry_out(protocol::OpenLink command);
  void carry_out(protocol::ConnectLink command);
  void carry_out(const protocol::WakeLinks& command);
  void carry_out(const protocol::CloseLink& command);

 private:
  struct Unconnected {
    LinkEnd end;
    Lane* lane;
  };

  void on_card(std::size_t card, const Result<>& state);

  // On the set-up loop.
  void run_setup_loop();
  Result<> open(const protocol::OpenLink& command, std::size_t lane);
  Result<> connect(const protocol::ConnectLink& command);

  std::optional<protocol::Permit> take_permit(protocol::LinkId link,
                                              const protocol::Wanted& wanted) override;
  void give_back(const protocol::Permit& permit, const Result<>& outcome,
                 const std::string& route) override;
  void link_ready(protocol::LinkId link) override;
  void source_opened(protocol::LinkId link, Result<protocol::Source> source) override;
  void link_failed(protocol::LinkId link, const Error& error) override;

  const LocalCache& cache_;
  std::unique_ptr<transport::Transport> transport_;
  LanePlan plan_;
  Metrics& metrics_;
  Step step_;
  CopierFilter filter_;
  std::vector<std::unique_ptr<Lane>> lanes_;
  Packers packers_;  // They post to the lanes, so they end first.
  std::thread setup_thread_;
  std::unique_ptr<transport::CardWatch> card_watch_;
  std::map<protocol::LinkId, Lane*> lane_of_;  // Under the node's lock.

  // The set-up loop's own.
  std::map<protocol::LinkId, Unconnected> unconnected_;
  bool stopping_ = false;
};

}  // namespace kvlane
