#include "agent/data_path.h"

#include <future>
#include <utility>

#include "core/error.h"
#include "core/log.h"
#include "core/thread.h"

namespace kvlane {

using protocol::LinkId;
using protocol::Node;
using protocol::Time;

static_assert(protocol::kPlainSlotBytes == transport::kSlotBytes &&
              protocol::kPlainWindow == transport::kWindowSlots);

Result<> DataPath::start() {
  for (std::int64_t lane = 0; lane < plan_.lanes; ++lane) {
    KVLANE_ASSIGN(auto started, Lane::start(cache_, transport_->setup_loop(), lane,
                                            transport_->cards()[plan_.card_of(lane)].cpus));
    lanes_.push_back(std::move(started));
  }
  KVLANE_ASSIGN(setup_thread_, start_thread("kvlane-setup", [this] { run_setup_loop(); }));
  return {};
}

void DataPath::run_setup_loop() {
  const KeptToCpus near(transport_->cards().front().cpus);  // So is the memory that it pins.
  const auto visit = Gpu::visit(cache_.gpu);
  if (!visit) log(LogLevel::warning, "{}", visit.error().message);
  while (!stopping_) transport_->setup_loop().progress(/*may_sleep=*/true);
  transport_->setup_loop().finish();
}

// The closed node has hung up on all peers. No link reaches a lane after those commands.
void DataPath::stop() {
  if (setup_thread_.joinable()) {
    const auto reached = std::make_shared<std::promise<void>>();
    transport_->setup_loop().post([reached] { reached->set_value(); });
    reached->get_future().wait();
  }
  for (const auto& lane : lanes_) lane->stop();
  if (!setup_thread_.joinable()) return;
  transport_->setup_loop().post([this] { stopping_ = true; });
  setup_thread_.join();
}

void DataPath::carry_out(protocol::OpenLink command) {
  Lane* lane = lanes_[plan_.lane_of(command.link, command.terms.cards)].get();
  lanes_of_[command.link.peer].insert(lane);
  transport_->setup_loop().post([this, lane, command = std::move(command)] {
    if (const auto opened = open(command, *lane); !opened)
      link_failed(command.link, opened.error());
  });
}

void DataPath::carry_out(protocol::ConnectLink command) {
  transport_->setup_loop().post([this, command = std::move(command)] {
    if (const auto connected = connect(command); !connected)
      link_failed(command.link, connected.error());
  });
}

void DataPath::carry_out(const protocol::WakeLinks& command) {
  for (Lane* lane : lanes_of_.at(command.peer)) lane->wake(command.peer);
}

// By way of the set-up loop, so that it comes after the peer's links have reached their lanes.
void DataPath::carry_out(const protocol::HangUp& command) {
  auto found = lanes_of_.extract(command.peer);
  if (found.empty()) return;
  transport_->setup_loop().post([this, peer = command.peer, lanes = std::move(found.mapped())] {
    unconnected_.erase(unconnected_.lower_bound({peer, 0}),
                       unconnected_.lower_bound({peer + 1, 0}));
    for (Lane* lane : lanes) lane->drop(peer);
  });
}

Result<> DataPath::open(const protocol::OpenLink& command, Lane& lane) {
  const protocol::ChannelTerms& agreed = command.terms;
  const transport::LinkTerms terms{
      .library = *agreed.transport,
      .same_host = agreed.same_host,
      .map = agreed.map,
      .read = agreed.read,
      .card = static_cast<std::size_t>(command.link.index % agreed.cards),
      .only_card = agreed.cards == 1,
      .slot_bytes = static_cast<std::size_t>(agreed.slot_bytes),
      .window = static_cast<std::size_t>(agreed.window),
      .labelled = agreed.labelled,
      .device_ring = agreed.device_ring};
  LinkEnd end;
  if (command.sender) {
    KVLANE_ASSIGN(end, transport_->open_sender(terms));
  } else {
    KVLANE_ASSIGN(end, transport_->open_receiver(terms));
  }
  const std::string address = std::visit([](const auto& link) { return link->address(); }, end);
  unconnected_.emplace(command.link, Unconnected{std::move(end), &lane});
  step_([&](Node& node, Time) { node.link_opened(command.link, address); });
  return {};
}

Result<> DataPath::connect(const protocol::ConnectLink& command) {
  auto found = unconnected_.extract(command.link);
  if (found.empty()) return {};  // It has failed to open.
  Lane& lane = *found.mapped().lane;
  ChannelContext context{command.link, cache_, *this, lane.make_copier(),
                         std::bind_front(&Metrics::meter_link, &metrics_)};
  if (filter_) context.copier = filter_(std::move(context.copier));
  KVLANE_ASSIGN(auto channel,
                open_channel(std::move(context), std::move(found.mapped().end), command));
  lane.adopt(command.link, std::move(channel));
  return {};
}

std::optional<protocol::Permit> DataPath::take_permit(LinkId link, const protocol::Wanted& wanted) {
  std::optional<protocol::Permit> permit;
  step_([&](Node& node, Time now) { permit = node.take_permit(now, link, wanted); });
  return permit;
}

void DataPath::give_back(const protocol::Permit& permit, const Result<>& outcome,
                         const std::string& route) {
  step_([&](Node& node, Time now) { node.give_back(now, permit, outcome, route); });
}

void DataPath::source_opened(protocol::PeerId peer, Result<protocol::Source> source) {
  step_([&](Node& node, Time) { node.source_opened(peer, std::move(source)); });
}

void DataPath::link_failed(LinkId link, const Error& error) {
  step_([&](Node& node, Time) { node.link_failed(link, error); });
}

}  // namespace kvlane
