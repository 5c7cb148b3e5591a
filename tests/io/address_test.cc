#include "io/address.h"

#include "tests/support/results.h"

namespace kvlane::test {
namespace {

TEST(Addresses, ParseAndFormat) {
  for (const char* text : {"127.0.0.1:7100", "[::1]:0", "pod-3.svc:65535"}) {
    EXPECT_EQ(must(Address::parse(text)).format(), text);
  }
  EXPECT_EQ(must(Address::parse("[::1]", 5)).format(), "[::1]:5");
  for (const char* text : {"", "host", ":1", "host:", "host:65536", "host:-1", "::1:80", "[host]:1",
                           "http://host:1", "host :1"}) {
    EXPECT_TRUE(fails(Address::parse(text), ErrorKind::invalid_argument)) << text;
  }
}

}  // namespace
}  // namespace kvlane::test
