#include "agent/channel/copier.h"
#include "agent/channel/store_chooser.h"
#include "cache/direct_copy.h"

namespace kvlane {
namespace {

class HostCopier final : public Copier {
 public:
  explicit HostCopier(const LocalCache& cache) : cache_(cache) {}

  void start(const Copy& copy, Done done) override { done(run(copy)); }

 private:
  Checksum run(const Copy& copy) {
    using enum protocol::Permit::Kind;
    const protocol::Permit& permit = *copy.permit;
    const Selection& payload = *permit.selection;
    const std::int64_t offset = permit.range.offset;
    Checksum sum;
    if (permit.kind == read) {
      if (copy.source != nullptr)
        copy_range({*copy.source, *permit.source}, {cache_, payload}, offset, permit.range.bytes);
      return sum;
    }
    const auto write = [&](Stores stores) {
      sum = permit.kind == gather ? payload.gather(cache_, offset, copy.chunk, copy.seed, stores)
                                  : payload.scatter(cache_, offset, copy.chunk, copy.seed, stores);
      return copy.chunk.size();
    };
    const bool read_here_soon = permit.kind == gather
                                    ? copy.memory != transport::Memory::shared
                                    : stores_for(payload.bytes()) == Stores::cached;
    if (read_here_soon) {
      write(Stores::cached);
    } else {
      stores_.write_with(write);
    }
    return sum;
  }

  const LocalCache& cache_;
  StoreChooser stores_;
};

}  // namespace

std::shared_ptr<Copier> make_host_copier(const LocalCache& cache) {
  return std::make_shared<HostCopier>(cache);
}

}  // namespace kvlane
