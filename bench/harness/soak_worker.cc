#include "bench/harness/soak_worker.h"

#include <malloc.h>
#include <poll.h>

#include <chrono>
#include <deque>
#include <map>
#include <numeric>
#include <vector>

#include "bench/harness/soak_network.h"
#include "core/error.h"
#include "core/numbers.h"

namespace kvlane::harness {
namespace {

using Clock = std::chrono::steady_clock;
using Blocks = std::vector<std::int64_t>;

constexpr std::int64_t kPlanes = 8;
constexpr std::int64_t kRowWords = 32;  // One token of one plane.
constexpr std::uint64_t kPoisonWord = 0xA5A5A5A5A5A5A5A5;

// Which request's tokens some blocks should hold. All their other bytes should be poison.
struct Contents {
  std::uint64_t request = 0;
  std::int64_t first_token = 0;
  std::int64_t end_token = 0;
};

// Blocks are reused at once, and a free one is poison, so a late write or read shows.
class TinyPool {
 public:
  TinyPool() { std::iota(free_.begin(), free_.end(), 0); }

  Result<Cache> cache() {
    std::vector<Layer> layers(kPlanes / 2);
    for (std::int64_t plane = 0; plane < kPlanes; ++plane) {
      layers[plane / 2].push_back({{.data = row(plane, 0, 0),
                                    .dtype = DType::bfloat16,
                                    .shape = {kSoakBlocks, kSoakBlockSize, 2, kRowWords * 2}}});
    }
    return Cache::create(layers);
  }

  std::optional<Blocks> take(std::int64_t tokens) {
    const std::int64_t count = divide_up(tokens, kSoakBlockSize);
    if (count > std::ssize(free_)) return std::nullopt;
    Blocks blocks(free_.end() - count, free_.end());
    free_.resize(free_.size() - count);
    return blocks;
  }
  void give_back(const Blocks& blocks) {
    write(blocks, {});
    free_.insert(free_.end(), blocks.rbegin(), blocks.rend());
  }
  [[nodiscard]] const Blocks& free_blocks() const { return free_; }

  void write(const Blocks& blocks, const Contents& contents) {
    for_each(blocks, contents,
             [](std::uint64_t& word, std::uint64_t right, bool) { word = right; });
  }
  // Unless they are `defined`, the request's own tokens may hold anything.
  Result<> check(const Blocks& blocks, const Contents& contents, bool defined = true) {
    std::uint64_t wrong = 0;
    for_each(blocks, contents, [&](std::uint64_t word, std::uint64_t right, bool inside) {
      if (defined || !inside) wrong |= word ^ right;
    });
    if (wrong == 0) return {};
    return fail(
        ErrorKind::corrupt, "wrong bytes in {}",
        contents.end_token == 0 ? "a free block" : fmt::format("request {}", contents.request));
  }

 private:
  std::uint64_t* row(std::int64_t plane, std::int64_t block, std::int64_t token) {
    return &words_[((plane * kSoakBlocks + block) * kSoakBlockSize + token) * kRowWords];
  }

  void for_each(const Blocks& blocks, const Contents& contents, const auto& visit) {
    for (std::int64_t plane = 0; plane < kPlanes; ++plane) {
      for (std::int64_t token = 0; token < std::ssize(blocks) * kSoakBlockSize; ++token) {
        std::uint64_t* words = row(plane, blocks[token / kSoakBlockSize], token % kSoakBlockSize);
        const bool inside = token >= contents.first_token && token < contents.end_token;
        // An odd factor, so that no two words of the soak are equal.
        constexpr std::uint64_t kFactor = 0x9E3779B97F4A7C15;
        std::uint64_t right =
            inside ? ((contents.request << 24) + (token * kPlanes + plane) * kRowWords) * kFactor
                   : kPoisonWord;
        for (std::int64_t i = 0; i < kRowWords; ++i, right += inside ? kFactor : 0)
          visit(words[i], right, inside);
      }
    }
  }

  std::vector<std::uint64_t> words_ =
      std::vector(kPlanes * kSoakBlocks * kSoakBlockSize * kRowWords, kPoisonWord);
  Blocks free_ = Blocks(kSoakBlocks);
};

Result<> tell(const Socket& socket, Note note, std::string_view text = "") {
  note.text = {};
  text.copy(note.text.data(), note.text.size() - 1);
  return socket.send(std::as_bytes(std::span(&note, 1)));
}

class Worker {
 public:
  Worker(const Socket& socket, TinyPool& pool, Agent agent)
      : socket_(socket), pool_(pool), agent_(std::move(agent)) {}

  Result<> run() {
    while (true) {
      pollfd readable{.fd = socket_.descriptor(), .events = POLLIN, .revents = 0};
      const timespec moment{.tv_sec = 0, .tv_nsec = 100'000};
      if (ppoll(&readable, 1, running_.empty() ? nullptr : &moment, nullptr) > 0) {
        Note note;
        if (!socket_.receive(std::as_writable_bytes(std::span(&note, 1)))) return {};
        KVLANE_TRY(obey(note));
      }
      for (auto& [id, request] : running_) {
        if (Clock::now() >= request.cancel_at) request.handle.cancel();
      }
      for (const Handle& handle : agent_.poll()) KVLANE_TRY(finish(handle));
      KVLANE_TRY(start_queued());
    }
  }

 private:
  struct Running {
    Note note;
    Handle handle;
    Blocks blocks;
    Clock::time_point cancel_at;
  };

  Result<> obey(Note note) {
    if (note.type == Note::Type::report) {
      KVLANE_TRY(pool_.check(pool_.free_blocks(), {}));
      malloc_trim(0);  // What closed links have freed is no leak.
      note.stats = agent_.stats();
      return tell(socket_, note);
    }
    if (note.type == Note::Type::reset) {
      reset_connections(socket_.descriptor());
      return {};
    }
    if (note.type == Note::Type::cancel) {
      for (auto& [id, request] : running_) {
        if (request.note.request == note.request) request.cancel_at = {};
      }
      return {};
    }
    queue_.push_back(note);
    KVLANE_TRY(start_queued());
    if (note.type == Note::Type::pull && !queue_.empty())
      KVLANE_TRY(agent_.hold(std::array{std::string(note.text.data())}));
    return {};
  }

  Result<Handle> start(const Note& note, const Blocks& blocks) {
    KVLANE_TRY(pool_.check(blocks, {}));
    if (note.type == Note::Type::pull) {
      KVLANE_ASSIGN(const Pull pull, agent_.pull(std::array{std::string(note.text.data())}, blocks,
                                                 note.tokens, {.skip_tokens = note.skip_tokens}));
      return Handle(pull);
    }
    pool_.write(blocks, {note.request, 0, note.tokens});
    KVLANE_ASSIGN(const Offer offer,
                  agent_.offer(std::to_string(note.request), blocks, note.tokens));
    KVLANE_TRY(tell(socket_, {Note::Type::offered, note.request}, offer.ticket()));
    return Handle(offer);
  }

  Result<> start_queued() {
    for (; !queue_.empty(); queue_.pop_front()) {
      const Note& note = queue_.front();
      auto blocks = pool_.take(note.tokens);
      if (!blocks) break;
      KVLANE_ASSIGN(const Handle handle, start(note, *blocks));
      const auto cancel_at = note.cancel_after_us
                                 ? Clock::now() + std::chrono::microseconds(*note.cancel_after_us)
                                 : Clock::time_point::max();
      running_.emplace(handle.id(), Running{note, handle, std::move(*blocks), cancel_at});
    }
    return {};
  }

  Result<> finish(const Handle& handle) {
    if (handle.kind() == RequestKind::hold) return {};
    const auto entry = running_.extract(handle.id());
    if (!entry) return fail(ErrorKind::corrupt, "request {} ended twice", handle.request_id());
    const auto& [note, same, blocks, cancel_at] = entry.mapped();
    const Result<> outcome = handle.wait(0);
    const Result<Pull> pulled = handle.as<Pull>();
    KVLANE_TRY(
        pool_.check(blocks, {note.request, note.skip_tokens, note.tokens}, outcome || !pulled));
    pool_.give_back(blocks);
    Note ended{Note::Type::ended, note.request};
    if (!outcome) ended.failure = outcome.error().kind;
    if (outcome && pulled) ended.bytes = pulled->bytes();
    return tell(socket_, ended, outcome ? "" : outcome.error().message);
  }

  const Socket& socket_;
  TinyPool& pool_;
  Agent agent_;
  std::deque<Note> queue_;  // They wait for blocks.
  std::map<std::uint64_t, Running> running_;
};

Result<> work(const Socket& socket, const AgentOptions& options) {
  TinyPool pool;
  KVLANE_ASSIGN(const Cache cache, pool.cache());
  KVLANE_ASSIGN(Agent agent, Agent::create(cache, options));
  return Worker(socket, pool, std::move(agent)).run();
}

}  // namespace

void run_soak_worker(const Socket& socket, const Result<AgentOptions>& options) {
  if (const auto worked = options ? work(socket, *options) : options.error(); !worked)
    std::ignore = tell(socket, {Note::Type::broken}, worked.error().message);
}

}  // namespace kvlane::harness
