// libFuzzer's entry point. $TORCHD_FUZZ names the parser.
#include <cstdint>
#include <cstdlib>

#include "absl/log/absl_check.h"
#include "absl/log/globals.h"

#include "tests/fuzz/parsers.h"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const torchd::test::Parser parser = [] {
    absl::SetMinLogLevel(absl::LogSeverityAtLeast::kFatal);
    const char* name = std::getenv("TORCHD_FUZZ");  // NOLINT(concurrency-mt-unsafe)
    ABSL_CHECK(name != nullptr) << "set TORCHD_FUZZ";
    return torchd::test::Parsers().at(name);
  }();
  parser({reinterpret_cast<const char*>(data), size}).IgnoreError();
  return 0;
}
