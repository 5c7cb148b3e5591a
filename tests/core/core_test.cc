#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <latch>
#include <thread>
#include <vector>

#include "core/error.h"
#include "core/text.h"
#include "core/thread_pool.h"
#include "core/view.h"
#include "tests/support/results.h"

namespace kvlane::test {
namespace {

constexpr auto kInvalid = ErrorKind::invalid_argument;

TEST(DTypes, NamesRoundTripAndAliasesResolve) {
  for (int i = 0; i <= static_cast<int>(DType::uint8); ++i) {
    const auto dtype = static_cast<DType>(i);
    EXPECT_EQ(must(parse_dtype(name(dtype))), dtype);
  }
  EXPECT_EQ(must(parse_dtype("fp8")), DType::float8_e4m3fn);
  EXPECT_EQ(must(parse_dtype("fp8_e4m3")), DType::float8_e4m3fn);
  EXPECT_EQ(must(parse_dtype("fp8_e5m2fnuz")), DType::float8_e5m2fnuz);
  // In ml_dtypes that is another format, with infinities.
  EXPECT_TRUE(fails(parse_dtype("float8_e4m3"), ErrorKind::unsupported, "float8_e4m3fn, "));
}

TEST(ErrorKinds, OnlyThoseThatEndARequestAreParsed) {
  EXPECT_EQ(parse_error_kind("peer_lost"), ErrorKind::peer_lost);
  EXPECT_EQ(parse_error_kind("io"), ErrorKind::io);
  EXPECT_EQ(parse_error_kind("still_running"), std::nullopt);
}

TEST(Text, LabelsAreUtf8OfLimitedLength) {
  EXPECT_TRUE(check_label("id", "r\xC3\xA9q \xE2\x82\xAC \xF0\x9F\x98\x80\n"));
  EXPECT_TRUE(check_label("id", std::string(1024, 'x')));
  EXPECT_TRUE(fails(check_label("id", std::string(1025, 'x')), kInvalid, "limit is 1024"));
  for (const char* bad : {"\x80", "\xC3", "\xC0\xAF", "\xE0\x9F\xBF", "\xED\xA0\x80",
                          "\xF0\x8F\xBF\xBF", "\xF4\x90\x80\x80", "\xFF"}) {
    EXPECT_TRUE(fails(check_label("id", bad), kInvalid, "not UTF-8")) << printable(bad);
  }
}

TEST(Text, QuotedTextIsOneLine) {
  EXPECT_EQ(quote("a\nb\x1B[0m\xFF\xC3\xA9{}"), "\"a\\x0ab\\x1b[0m\\xff\xC3\xA9{}\"");
}

TEST(Views, RefuseWhatNoKernelCanUse) {
  char byte = 0;
  EXPECT_TRUE(fails(View::of({.shape = {1}}), kInvalid, "null"));
  EXPECT_TRUE(View::of({.shape = {0, 4}}));
  EXPECT_TRUE(fails(View::of({.data = &byte, .shape = {-1}}), kInvalid, "negative"));
  EXPECT_TRUE(
      fails(View::of({.data = &byte, .shape = {2, 2}, .strides = {1}}), kInvalid, "strides"));
  EXPECT_TRUE(
      fails(View::of({.data = &byte, .shape = {1LL << 40, 1LL << 40}}), kInvalid, "larger"));
  EXPECT_TRUE(fails(View::of({.data = &byte, .shape = {4}, .strides = {INT64_MIN}}), kInvalid));
  EXPECT_TRUE(fails(View::of({.data = &byte, .shape = std::vector<std::int64_t>(9, 1)}), kInvalid));
}

TEST(Device, NamesAreReadAsTheyAreWritten) {
  for (const char* text : {"cpu", "cuda:0", "cuda:12"})
    EXPECT_EQ(name(must(parse_device(text))), text);
  EXPECT_EQ(name(must(parse_device("cuda"))), "cuda:0");
  for (const char* text : {"", "cuda:", "cuda:-1", "cuda:1x", "xpu"})
    EXPECT_TRUE(fails(parse_device(text), ErrorKind::unsupported, "use cpu, cuda or cuda:N"));
}

TEST(Views, OverlappingElementsAreNotWritable) {
  std::vector<char> memory(64);
  const auto writable = [&](std::vector<std::int64_t> strides) {
    return must(View::of({.data = &memory[32], .shape = {3, 4}, .strides = std::move(strides)}))
        .check_writable();
  };
  EXPECT_TRUE(writable({4, 1}));
  EXPECT_TRUE(writable({-1, 3}));
  EXPECT_TRUE(writable({7, 2}));
  EXPECT_TRUE(fails(writable({0, 1}), kInvalid, "overlap"));
  EXPECT_TRUE(fails(writable({3, 1}), kInvalid, "overlap"));
}

TEST(ThreadPool, RunsEachTaskOnceForConcurrentCallers) {
  std::vector<std::atomic<int>> runs(1000);
  std::vector<std::jthread> callers;
  callers.reserve(4);
  for (int caller = 0; caller < 4; ++caller) {
    callers.emplace_back([&] {
      for (int i = 0; i < 25; ++i) parallel_for(1000, 3, [&](std::int64_t task) { ++runs[task]; });
    });
  }
  callers.clear();
  for (const auto& count : runs) ASSERT_EQ(count, 100);
}

// The tasks wait for each other, so this returns only if they really run side by side.
void meet_on_three_threads() {
  std::latch all_here(3);
  parallel_for(3, 3, [&](std::int64_t /*task*/) { all_here.arrive_and_wait(); });
}

TEST(ThreadPool, WorksAgainInAForkedChild) {
#ifdef __SANITIZE_THREAD__
  GTEST_SKIP() << "ThreadSanitizer can't start threads after a fork";
#endif
  meet_on_three_threads();
  const pid_t child = fork();
  if (child == 0) {
    alarm(20);
    meet_on_three_threads();
    _exit(0);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

}  // namespace
}  // namespace kvlane::test
