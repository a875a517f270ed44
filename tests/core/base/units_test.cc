#include "core/base/units.h"

#include "gtest/gtest.h"

namespace torchd {
namespace {

TEST(UnitsTest, ASizeIsDecimalUnlessItHasAnI) {
  EXPECT_EQ(ParseSize("64"), 64);
  EXPECT_EQ(ParseSize("64 b"), 64);
  for (const char* text : {"64MB", "64 mb", "64M", "0.064GB"})
    EXPECT_EQ(ParseSize(text), 64'000'000) << text;
  for (const char* text : {"64MiB", "64Mi", "64mib", "65536 KiB"})
    EXPECT_EQ(ParseSize(text), 67'108'864) << text;
  for (const char* text : {"", "MB", "-1MB", "1.5", "64XB", "64iB", "1M2", "1e3", "9999999TiB"})
    EXPECT_EQ(ParseSize(text), std::nullopt) << text;
}

TEST(UnitsTest, ATimeNeedsItsUnit) {
  for (const char* text : {"5ms", "5 MS", "5msec", "5000µs", "0.005s", "5 milliseconds"})
    EXPECT_EQ(ParseTime(text), absl::Milliseconds(5)) << text;
  for (const char* text : {"1h30m", "90 min", "1.5 Hours", "1hr 30mins", "0.0625d"})
    EXPECT_EQ(ParseTime(text), absl::Minutes(90)) << text;
  EXPECT_EQ(ParseTime("0"), absl::ZeroDuration());
  EXPECT_EQ(ParseTime("-2s"), absl::Seconds(-2));
  for (const char* text : {"", "5", "ms", "5 months", "1h30", "1.2.3s", "5 ss"})
    EXPECT_EQ(ParseTime(text), std::nullopt) << text;
}

}  // namespace
}  // namespace torchd
