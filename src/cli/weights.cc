#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <filesystem>
#include <string_view>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "cli/commands.h"
#include "core/error.h"
#include "core/text.h"

namespace kvlane::cli {
namespace {

void print_lines(std::string_view heading, const std::vector<std::string>& lines) {
  for (const std::string& line : lines) fmt::print("{:<20}{}\n", std::exchange(heading, ""), line);
}

void print_table(const ModelInfo& info, std::int64_t tp_size) {
  print_lines("model",
              {fmt::format("{}, {} layers, {}", info.model_type, info.layers, name(info.dtype))});
  print_lines("dialect", {info.dialect});
  print_lines("scheme", info.schemes.empty() ? std::vector<std::string>{"none"} : info.schemes);
  print_lines("KV scales",
              {info.kv_scales ? "in the checkpoint" : "none announced; 1.0 by default"});
  print_lines("unquantized",
              info.schemes.empty() ? std::vector<std::string>{"everything"} : info.unquantized);
  print_lines("valid TP sizes", {fmt::format("{}", fmt::join(info.tp_sizes, ", "))});
  print_lines("weights per rank",
              {fmt::format("{} at TP {}", format_bytes(info.weight_bytes), tp_size)});
  print_lines("KV per token",
              {fmt::format("{} per rank in {}, {} in FP8", format_bytes(info.kv_bytes_per_token),
                           name(info.dtype), format_bytes(info.fp8_kv_bytes_per_token))});
}

// On a terminal, one line that is rewritten; in a log, a line for each tenth.
Progress show_progress(std::string_view doing, std::string_view things) {
  const bool terminal = isatty(STDERR_FILENO) != 0;
  return [=](std::string_view /*module*/, std::int64_t done, std::int64_t total) {
    const std::int64_t steps = terminal ? 100 : 10;
    if (done * steps / total == (done - 1) * steps / total) return true;
    const std::string line =
        fmt::format("{} {:3}% ({} of {} {}){}", doing, done * 100 / total, done, total, things,
                    terminal && done < total ? '\r' : '\n');
    std::fputs(line.c_str(), stderr);
    return true;
  };
}

Result<ShardOptions> to_shard_options(const WeightsOptions& options) {
  ShardOptions shard = options.shard;
  if (!options.fp8_dtype.empty()) {
    KVLANE_ASSIGN(shard.fp8_dtype, parse_dtype(options.fp8_dtype));
  }
  return shard;
}

}  // namespace

Result<> inspect_weights(const WeightsOptions& options) {
  KVLANE_ASSIGN(const ShardOptions shard, to_shard_options(options));
  KVLANE_ASSIGN(const ModelInfo info, inspect_model(options.folder, shard));
  if (!options.json) {
    print_table(info, shard.tp_size.value_or(1));
    return {};
  }
  const nlohmann::ordered_json report = {{"model_type", info.model_type},
                                         {"layers", info.layers},
                                         {"dtype", name(info.dtype)},
                                         {"dialect", info.dialect},
                                         {"schemes", info.schemes},
                                         {"kv_scales", info.kv_scales},
                                         {"unquantized", info.unquantized},
                                         {"tp_sizes", info.tp_sizes},
                                         {"tp_size", shard.tp_size.value_or(1)},
                                         {"weight_bytes", info.weight_bytes},
                                         {"kv_bytes_per_token", info.kv_bytes_per_token},
                                         {"fp8_kv_bytes_per_token", info.fp8_kv_bytes_per_token}};
  fmt::print("{}\n", report.dump(2));
  return {};
}

Result<> quantize_weights(const WeightsOptions& options) {
  const auto start = std::chrono::steady_clock::now();
  KVLANE_TRY(quantize_model(
      options.folder, options.out,
      {.quantization = options.shard.quantization,
       .ignore = options.shard.ignore,
       .progress = options.quiet ? Progress() : show_progress("quantizing", "tensors"),
       .threads = options.shard.threads}));
  if (options.quiet) return {};
  const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
  std::int64_t bytes = 0;
  for (const auto& entry : std::filesystem::directory_iterator(options.out)) {
    if (entry.is_regular_file()) bytes += static_cast<std::int64_t>(entry.file_size());
  }
  fmt::print("wrote {}: {}, in {:.1f} s\n", printable(options.out), format_bytes(bytes),
             took.count());
  return {};
}

Result<> shard_weights(const WeightsOptions& options) {
  // Better now than after a long load.
  const auto folder = std::filesystem::path(options.out).parent_path();
  if (access(folder.empty() ? "." : folder.c_str(), W_OK) != 0) {
    return errno_error(fmt::format("can't write {}", printable(options.out)));
  }
  const auto start = std::chrono::steady_clock::now();
  KVLANE_ASSIGN(ShardOptions shard_options, to_shard_options(options));
  if (!options.quiet) shard_options.progress = show_progress("loading", "modules");
  KVLANE_ASSIGN(const Shard shard, load_shard(options.folder, shard_options));
  KVLANE_TRY(shard.save(options.out));
  if (options.quiet) return {};
  const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
  fmt::print("wrote {}: {}, {} layout, in {:.1f} s\n", printable(options.out),
             format_bytes(static_cast<std::int64_t>(std::filesystem::file_size(options.out))),
             shard.layout(), took.count());
  return {};
}

}  // namespace kvlane::cli
