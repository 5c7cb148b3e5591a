#include "agent/data_path.h"

#include <future>
#include <utility>

#include "core/error.h"
#include "core/log.h"
#include "core/text.h"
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
  for (const transport::Card& card : transport_->cards()) {
    if (!card.device.empty()) metrics_.set_card(card.device, true);
  }
  KVLANE_ASSIGN(card_watch_, transport::CardWatch::start(
                                 transport_->cards(), std::bind_front(&DataPath::on_card, this)));
  return {};
}

void DataPath::on_card(std::size_t card, const Result<>& state) {
  const std::string& name = transport_->cards()[card].device;
  metrics_.set_card(name, state.has_value());
  log(LogLevel::warning, "the network device {} is {}", quote(name), state ? "up again" : "down");
  step_([&](Node& node, Time now) {
    node.card_changed(now, static_cast<std::int64_t>(card), state);
  });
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
  card_watch_.reset();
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
  const std::size_t lane = plan_.lane_of(command.link, command.terms.cards);
  lane_of_[command.link] = lanes_[lane].get();
  transport_->setup_loop().post([this, lane, command = std::move(command)] {
    if (const auto opened = open(command, lane); !opened) link_failed(command.link, opened.error());
  });
}

void DataPath::carry_out(protocol::ConnectLink command) {
  transport_->setup_loop().post([this, command = std::move(command)] {
    if (const auto connected = connect(command); !connected)
      link_failed(command.link, connected.error());
  });
}

void DataPath::carry_out(const protocol::WakeLinks& command) {
  for (auto next = lane_of_.lower_bound({command.peer});
       next != lane_of_.end() && next->first.peer == command.peer; ++next)
    next->second->wake(next->first);
}

// By way of the set-up loop, so that it comes after the link has reached its lane.
void DataPath::carry_out(const protocol::CloseLink& command) {
  transport_->setup_loop().post(
      [this, link = command.link, lane = lane_of_.extract(command.link).mapped()] {
        unconnected_.erase(link);
        lane->drop(link);
      });
}

Result<> DataPath::open(const protocol::OpenLink& command, std::size_t lane) {
  const protocol::ChannelTerms& agreed = command.terms;
  const transport::LinkTerms terms{
      .library = *agreed.transport,
      .same_host = agreed.same_host,
      .map = agreed.map,
      .read = agreed.read,
      .card = static_cast<std::size_t>(command.link.index % agreed.cards),
      .only_card = agreed.cards == 1,
      .lane = lane,
      .plain = !agreed.heals,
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
  unconnected_.emplace(command.link, Unconnected{std::move(end), lanes_[lane].get()});
  step_([&](Node& node, Time) { node.link_opened(command.link, address); });
  return {};
}

Result<> DataPath::connect(const protocol::ConnectLink& command) {
  auto found = unconnected_.extract(command.link);
  if (found.empty()) return {};  // It has failed to open.
  Lane& lane = *found.mapped().lane;
  ChannelContext context{command.link, cache_, *this, lane.make_copier(packers_),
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

void DataPath::link_ready(LinkId link) {
  step_([&](Node& node, Time) { node.link_ready(link); });
}

void DataPath::source_opened(LinkId link, Result<protocol::Source> source) {
  step_([&](Node& node, Time now) { node.source_opened(now, link, std::move(source)); });
}

void DataPath::link_failed(LinkId link, const Error& error) {
  step_([&](Node& node, Time now) { node.link_failed(now, link, error); });
}

}  // namespace kvlane
