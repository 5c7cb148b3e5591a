#include <algorithm>
#include <cstdio>
#include <exception>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <CLI/CLI.hpp>

#include "bench/harness/bench.h"
#include "bench/harness/geometry.h"
#include "cli/commands.h"
#include "core/error.h"
#include "core/thread_pool.h"
#include "kvlane/version.h"
#include "reference/server/serve.h"

namespace kvlane::cli {
namespace {

using harness::BenchOptions;
using harness::Geometry;

constexpr int kUsageError = 2;

std::string value_name(const Option& option) {
  if (std::holds_alternative<bool*>(option.value)) return "true|false";
  return option.choices.empty() ? "VALUE" : fmt::format("{}", fmt::join(option.choices, "|"));
}

std::string default_of(const Option& option) {
  const auto format = []<class T>(const T* value) {
    if constexpr (std::is_same_v<T, std::vector<std::string>>) {
      return fmt::format("{}", fmt::join(*value, ","));
    } else if constexpr (std::is_same_v<T, std::optional<std::int64_t>>) {
      return *value ? std::to_string(**value) : "";
    } else {
      return fmt::format("{}", *value);
    }
  };
  return std::visit(format, option.value);
}

void add_bench_options(CLI::App& command, BenchOptions& options) {
  command
      .add_option("--model", options.model,
                  "A model's folder, a TOML file, or one of " + Geometry::builtin_names())
      ->capture_default_str();
  command.add_option("--dtype", options.dtype, "The cache's dtype, in place of the model's");
  command.add_option("--block-size", options.block_size, "Tokens in a block")
      ->check(CLI::Range(1, 1 << 20))
      ->capture_default_str();
  auto* mib = command.add_option("--mib", options.mib, "The request's size")
                  ->check(CLI::Range(1, 1 << 20))
                  ->capture_default_str();
  command.add_option("--tokens", options.tokens, "The request's size in tokens instead")
      ->check(CLI::Range(1, 1 << 24))
      ->excludes(mib);
  command.add_option("--rounds", options.rounds, "Timed rounds")
      ->check(CLI::Range(1, 10000))
      ->capture_default_str();
  command.add_option("--threads", options.threads, "Threads for insert [one a core, up to 8]")
      ->check(CLI::Range(1, kMaxThreads));
  command.add_flag("--json", options.json, "Print JSON in place of the table");
  auto* soak = command.add_flag("--soak", options.soak,
                                "In place of timing: requests among cancellations and kills");
  auto* trace =
      command.add_option("--trace", options.trace, "Replay a Mooncake trace, scaled to --mib")
          ->type_name("FILE");
  command.add_option("--requests", options.requests, "Of the soak [100000], or of the trace [all]")
      ->check(CLI::Range(1, 1'000'000'000));
  auto* listen = command
                     .add_option("--listen", options.listen,
                                 "Be prefill for one --connect; takes the next port too")
                     ->type_name("HOST:PORT");
  auto* connect =
      command
          .add_option("--connect", options.connect, "Time the link from the host that has --listen")
          ->type_name("HOST:PORT");

  for (const Option& option : options_of(options.agent)) {
    if (!option.tests_links) continue;
    const auto add = [&]<class T>(T* value) {
      if constexpr (std::is_same_v<T, bool>) {
        command.add_flag(option.flag(), *value, std::string(option.help));
      } else {
        command.add_option(option.flag(), *value, std::string(option.help))
            ->type_name(value_name(option))
            ->default_str(default_of(option));
      }
    };
    std::visit(add, option.value);
  }

  for (CLI::Option* flag : command.get_options()) {
    const auto among = [&](std::initializer_list<std::string_view> names) {
      return std::ranges::count(names, flag->get_single_name()) != 0;
    };
    if (!among({"help", "soak", "json", "requests", "transport"})) soak->excludes(flag);
    if (among({"model", "dtype", "block-size", "mib", "tokens", "rounds", "json", "connect"}))
      listen->excludes(flag);
    if (among({"trace", "threads", "requests"})) flag->excludes(listen, connect);
    if (among({"rounds", "threads"})) trace->excludes(flag);
  }
}

Result<> run_bench(BenchOptions options) {
  if (!options.trace.empty()) return harness::replay(options);
  if (options.soak) {
    if (options.requests == 0) options.requests = 100'000;
    KVLANE_TRY(check_range("--requests", options.requests, 2000, 1'000'000'000));
    return harness::soak(options);
  }
  if (options.requests != 0) return invalid("--requests needs --soak or --trace");
  if (!options.listen.empty()) return harness::bench_listen(options);
  return options.connect.empty() ? harness::bench(options) : harness::bench_connect(options);
}

// What all commands under `weights` have in common.
void add_model_options(CLI::App& command, WeightsOptions& options) {
  command.add_option("DIR", options.folder, "A Hugging Face model's folder")->required();
  command.add_option(
      "--quantization", options.shard.quantization,
      "fp8_tensor, fp8_channel, fp8_block or mxfp8; or fp8, for the config's own scheme or "
      "else fp8_channel");
  command
      .add_option("--ignore", options.shard.ignore,
                  "A module to leave unquantized; may be repeated")
      ->allow_extra_args(false);
}

void add_shard_options(CLI::App& command, WeightsOptions& options) {
  ShardOptions& shard = options.shard;
  add_model_options(command, options);
  command.get_option("--quantization")->default_str("as the checkpoint is");
  command.add_option("--tp", shard.tp_size, "Tensor-parallel ranks");
  command.add_option("--ep", shard.ep_size, "Expert-parallel ranks");
  command.add_option("--layout", shard.layout, "plain or marlin [plain, or by compute capability]");
  command.add_option("--compute-capability", shard.compute_capability, "The GPU's, as 86 for 8.6");
}

void add_output_options(CLI::App& command, WeightsOptions& options, const std::string& out) {
  command.add_option("--threads", options.shard.threads, "At most this many [one a core, up to 8]");
  command.add_option("--out", options.out, out)->required();
  command.add_flag("--quiet", options.quiet, "Print nothing but warnings and errors");
}

void add_weights_commands(CLI::App& weights, WeightsOptions& options, Result<>& result) {
  weights.require_subcommand(1);
  CLI::App& inspect = *weights.add_subcommand("inspect", "Describe a model from its config alone");
  inspect.callback([&] { result = inspect_weights(options); });
  add_shard_options(inspect, options);
  inspect.add_flag("--json", options.json, "Print JSON in place of the table");

  CLI::App& shard = *weights.add_subcommand("shard", "Write one rank's shard to a file");
  shard.callback([&] { result = shard_weights(options); });
  add_shard_options(shard, options);
  // Left out, a rank would silently be 0.
  shard.get_option("--tp")->needs(
      shard.add_option("--rank", options.shard.tp_rank, "Of --tp, from 0"));
  shard.get_option("--ep")->needs(
      shard.add_option("--ep-rank", options.shard.ep_rank, "Of --ep, from 0"));
  shard.add_option("--fp8-dtype", options.fp8_dtype, "float8_e4m3fnuz, for AMD [float8_e4m3fn]");
  add_output_options(shard, options, "The file to write");

  CLI::App& quantize =
      *weights.add_subcommand("quantize", "Write an FP8 checkpoint for vLLM and other engines");
  quantize.callback([&] { result = quantize_weights(options); });
  add_model_options(quantize, options);
  quantize.get_option("--quantization")->required();
  add_output_options(quantize, options, "The folder to write, which must be new or empty");
}

// The file first, so that flags override it.
Result<> serve(const CLI::App& command) {
  server::Options options;
  for (const std::string& file : command.get_option("--config")->results())
    KVLANE_TRY(options.read(file));
  for (const Option& option : options_of(options)) {
    const auto& values = command.get_option(option.flag())->results();
    if (!values.empty()) KVLANE_TRY(within(option.flag(), options.set(option.key, values)));
  }
  return server::serve(std::move(options));
}

void add_serve_options(CLI::App& command, Result<>& result) {
  command.callback([&] { result = serve(command); });
  command.add_option("--config", "A TOML file, whose keys are these flags' names with _ for -")
      ->type_name("FILE");
  server::Options defaults;
  for (const Option& option : options_of(defaults)) {
    command.add_option(option.flag())
        ->description(std::string(option.help))
        ->take_all()
        ->type_name(value_name(option))
        ->default_str(default_of(option));
  }
}

int run(int argc, char** argv) {
  CLI::App app("Moves paged KV caches and loads FP8 weights for disaggregated LLM serving.",
               "kvlane");
  app.set_version_flag("--version", fmt::format("kvlane {}", version()));
  app.require_subcommand(0, 1);

  Result<> result;
  BenchOptions bench_options;
  app.add_subcommand("demo", "Hand a KV cache from one process to another, and time it")
      ->callback([&] { result = demo(); });
  add_bench_options(*app.add_subcommand("bench", "Time hand-offs beside memcpy and one TCP stream")
                         ->callback([&] { result = run_bench(bench_options); }),
                    bench_options);
  app.add_subcommand("doctor", "List libraries, transports and devices, and try them")
      ->callback([&] { result = doctor(); });
  add_serve_options(
      *app.add_subcommand("serve", "Serve a model over HTTP, as prefill, decode or both"), result);
  WeightsOptions weights_options;
  add_weights_commands(*app.add_subcommand("weights", "Inspect, shard or quantize a model"),
                       weights_options, result);

  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kUsageError;
  }
  if (app.get_subcommands().empty()) {
    fmt::print(stderr, "{}", app.help());
    return kUsageError;
  }
  const bool printed = std::fflush(stdout) == 0;
  if (result && printed) return 0;
  fmt::print(stderr, "kvlane: {}\n", result ? "can't write the output" : result.error().message);
  const ErrorKind kind = result ? ErrorKind::io : result.error().kind;
  return kind == ErrorKind::invalid_argument || kind == ErrorKind::unsupported ? kUsageError : 1;
}

}  // namespace
}  // namespace kvlane::cli

int main(int argc, char** argv) {
  try {
    return kvlane::cli::run(argc, argv);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "kvlane: %s\n", error.what());
    return 1;
  }
}
