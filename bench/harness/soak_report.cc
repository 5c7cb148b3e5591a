#include "bench/harness/soak_report.h"

#include <unistd.h>

#include <filesystem>
#include <fstream>

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/text.h"

namespace kvlane::harness {
namespace {

// An allocator's own drift. Over a whole soak it comes to 50 bytes a request.
constexpr std::int64_t kMostGrowthBytes = 4 << 20;

double mib(std::int64_t bytes) { return static_cast<double>(bytes) / (1 << 20); }

std::string list(const std::map<std::string, std::int64_t>& outcomes) {
  std::string text;
  for (const auto& [outcome, count] : outcomes)
    text += fmt::format("{}{} {}", text.empty() ? "" : ", ", count, outcome);
  return text;
}

Result<> check_flat(const Footprint& first, const Footprint& last) {
  if (last.descriptors > first.descriptors) {
    return fail(ErrorKind::exhausted, "descriptors rose from {} to {}", first.descriptors,
                last.descriptors);
  }
  if (last.resident_bytes <= first.resident_bytes + kMostGrowthBytes) return {};
  return fail(ErrorKind::exhausted, "memory rose from {} to {}", format_bytes(first.resident_bytes),
              format_bytes(last.resident_bytes));
}

}  // namespace

Footprint Footprint::of(pid_t process) {
  const std::filesystem::path folder = fmt::format("/proc/{}", process);
  std::int64_t mapped_pages = 0;
  std::int64_t resident_pages = 0;
  std::int64_t shared_pages = 0;  // They come and go with each link that is replaced.
  std::ifstream(folder / "statm") >> mapped_pages >> resident_pages >> shared_pages;
  return {(resident_pages - shared_pages) * sysconf(_SC_PAGESIZE),
          std::distance(std::filesystem::directory_iterator(folder / "fd"), {})};
}

Result<> SoakReport::verdict() const {
  for (const Sample& sample : samples) {
    if (sample.pinned_blocks != 0)
      return fail(ErrorKind::exhausted, "{} blocks stayed pinned", sample.pinned_blocks);
  }
  if (segments_left != 0)
    return fail(ErrorKind::exhausted, "{} segments of shared memory were left", segments_left);
  KVLANE_TRY(within("prefill", check_flat(samples.front().prefill, samples.back().prefill)));
  return within("decode", check_flat(samples.front().decode, samples.back().decode));
}

std::string SoakReport::table() const {
  std::string text = fmt::format(
      "{} requests in {:.0f} s, with {} cancellations, {} kills, {} resets and {}\n"
      "offers: {}\npulls: {}\n{} pulled and verified; {} segments of shared memory left\n\n"
      "requests  pinned blocks  prefill MiB  descriptors  decode MiB  descriptors\n",
      requests, seconds, cancellations, kills, resets,
      no_cables.empty() ? fmt::format("{} pulled cables", cable_pulls) : "no cables: " + no_cables,
      list(offers), list(pulls), format_bytes(bytes), segments_left);
  for (const auto& [after, pinned_blocks, prefill, decode] : samples) {
    text += fmt::format("{:8}  {:13}  {:11.1f}  {:11}  {:10.1f}  {:11}\n", after, pinned_blocks,
                        mib(prefill.resident_bytes), prefill.descriptors,
                        mib(decode.resident_bytes), decode.descriptors);
  }
  return text;
}

std::string SoakReport::json() const {
  using Json = nlohmann::ordered_json;
  const auto of = [](const Footprint& footprint) {
    return Json{{"resident_bytes", footprint.resident_bytes},
                {"descriptors", footprint.descriptors}};
  };
  Json json{{"requests", requests},
            {"cancellations", cancellations},
            {"kills", kills},
            {"resets", resets},
            {"cable_pulls", cable_pulls},
            {"bytes", bytes},
            {"seconds", seconds},
            {"offers", offers},
            {"pulls", pulls},
            {"segments_left", segments_left}};
  for (const auto& [after, pinned_blocks, prefill, decode] : samples) {
    json["samples"].push_back({{"requests", after},
                               {"pinned_blocks", pinned_blocks},
                               {"prefill", of(prefill)},
                               {"decode", of(decode)}});
  }
  return json.dump(2) + "\n";
}

}  // namespace kvlane::harness
