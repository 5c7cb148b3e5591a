#include <cstdio>
#include <exception>

#include <fmt/core.h>
#include <CLI/CLI.hpp>

#include "cli/commands.h"
#include "cli/geometry.h"
#include "core/thread_pool.h"
#include "kvlane/system.h"

namespace kvlane::cli {
namespace {

constexpr int kUsageError = 2;

void add_bench_options(CLI::App& command, BenchOptions& options) {
  command
      .add_option("--model", options.model, "A TOML file, or one of " + Geometry::builtin_names())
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
}

int run(int argc, char** argv) {
  CLI::App app("Moves paged KV caches between the processes of a disaggregated LLM server.",
               "kvlane");
  app.set_version_flag("--version", fmt::format("kvlane {}", version()));
  app.require_subcommand(0, 1);

  Result<> result;
  BenchOptions bench_options;
  app.add_subcommand("demo", "Make one verified hand-off between two processes")->callback([&] {
    result = demo();
  });
  add_bench_options(
      *app.add_subcommand("bench", "Measure speed against this machine's ceilings")->callback([&] {
        result = bench(bench_options);
      }),
      bench_options);
  app.add_subcommand("doctor", "List libraries, transports and devices, and try them")
      ->callback([&] { result = doctor(); });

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
