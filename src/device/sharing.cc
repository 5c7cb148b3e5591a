#include "device/sharing.h"

#include <atomic>
#include <chrono>
#include <map>
#include <thread>

#include "core/error.h"
#include "core/fork.h"
#include "core/log.h"

namespace kvlane {
namespace {

// A peer closes its import once its own kernels have run, which may queue behind its engine's.
constexpr std::chrono::seconds kClosingTime{3};

// The roll's one word. Each side sets its own mark before it looks at the other's.
std::atomic_ref<std::uint64_t> withdrawn(const SharedBuffer& roll) {
  return std::atomic_ref(*reinterpret_cast<std::uint64_t*>(roll.bytes().data()));
}

// By their rolls' tokens. A process can't open its own handles, so it looks them up here.
std::map<std::uint64_t, const Export*>& own_exports() {
  static auto& all = *new std::map<std::uint64_t, const Export*>;
  return all;
}

void keep_for_good(std::vector<OwnedBytes> pieces) {
  static auto& kept = *new std::vector<std::vector<OwnedBytes>>;
  const auto lock = lock_process_tables();
  kept.push_back(std::move(pieces));
}

}  // namespace

Result<std::unique_ptr<Export>> Export::create(Gpu& gpu, std::vector<OwnedBytes> pieces) {
  KVLANE_ASSIGN(SharedBuffer roll, SharedBuffer::allocate(sizeof(std::uint64_t)));
  roll.hide_from_children();
  std::unique_ptr<Export> self(new Export(gpu, std::move(pieces), std::move(roll)));
  self->address_.roll = self->roll_.address();
  for (const OwnedBytes& piece : self->pieces_) {
    KVLANE_ASSIGN(self->address_.pieces.emplace_back(), gpu.export_memory(piece.bytes));
  }
  const auto lock = lock_process_tables();
  own_exports()[self->address_.roll.token] = self.get();
  return self;
}

void Export::withdraw() {
  const auto lock = lock_process_tables();
  own_exports().erase(roll_.address().token);
  if (withdrawn(roll_).exchange(1) == 0)
    deadline_ = std::chrono::steady_clock::now() + kClosingTime;
}

Export::~Export() {
  withdraw();
  while (roll_.mappings() > 1 && std::chrono::steady_clock::now() < deadline_)
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  if (roll_.mappings() <= 1) return;
  log(LogLevel::warning,
      "after {} s, a peer still maps memory of {}; kvlane's own stays allocated, and a cache of "
      "yours must not be freed before that peer has gone on or ended",
      kClosingTime.count(), name(gpu_.device()));
  keep_for_good(std::move(pieces_));
}

Result<std::unique_ptr<Import>> Import::open(Gpu& gpu, const Export::Address& address) {
  KVLANE_ASSIGN(SharedBuffer roll, SharedBuffer::map(address.roll, sizeof(std::uint64_t)));
  roll.hide_from_children();
  std::unique_ptr<Import> self(new Import(std::move(roll)));
  Gpu* holder = nullptr;
  {
    const auto lock = lock_process_tables();
    if (const auto own = own_exports().find(address.roll.token); own != own_exports().end()) {
      holder = &own->second->gpu_;
      self->pieces_ = own->second->pieces_;
    }
  }
  if (withdrawn(self->roll_) != 0) return fail(ErrorKind::peer_lost, "its agent is closing");
  if (holder != nullptr) KVLANE_TRY(gpu.open_peer(*holder));
  for (std::size_t i = 0; holder == nullptr && i < address.pieces.size(); ++i) {
    KVLANE_ASSIGN(const std::shared_ptr<std::byte> data, gpu.import_memory(address.pieces[i]));
    self->pieces_.push_back({{data.get(), address.pieces[i].bytes}, data});
  }
  if (self->pieces_.empty()) return self;
  KVLANE_ASSIGN(const bool held,
                gpu.holds(MemoryKind::device, Extent::of(self->pieces_[0].bytes.data(), 1)));
  self->on_another_gpu_ = !held;
  return self;
}

}  // namespace kvlane
