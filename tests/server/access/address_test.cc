#include "server/access/address.h"

#include "tests/support/testing.h"

namespace torchd::test {
namespace {

TEST(AddressTest, OnlyLoopbackAddressesAreLoopback) {
  for (const char* text : {"127.0.0.1:1", "127.9.9.9:1", "[::1]:1", "localhost:1", "8001"}) {
    EXPECT_TRUE(Address::Parse(text).value().IsLoopback()) << text;
  }
  for (const char* text : {"0.0.0.0:1", "[::]:1", "127.0.0.1.example:1", "192.0.2.1:1"}) {
    EXPECT_FALSE(Address::Parse(text).value().IsLoopback()) << text;
    EXPECT_EQ(Address::Parse(text).value().ToString(), text);
  }
}

TEST(AddressTest, RefusesWhatIsNotAHostAndAPort) {
  for (const char* text : {"", "host", ":8001", "::1", "host:65536", "host:-1", "http://host:1"}) {
    EXPECT_THAT(Address::Parse(text), IsInvalid("HOST:PORT")) << text;
  }
}

}  // namespace
}  // namespace torchd::test
