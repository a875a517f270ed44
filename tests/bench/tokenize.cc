// bench_tokenize TOKENIZER_JSON TEXTS_JSON SECONDS: tokenizes a list of texts again and again, on
// one thread. It prints the tokens of one pass, and the passes per second.
#include <array>
#include <iostream>
#include <span>
#include <string>
#include <vector>

#include "absl/log/absl_check.h"
#include "absl/time/clock.h"

#include "core/base/json.h"
#include "core/format/byte_source.h"
#include "core/processing/tokenizer/tokenizer.h"

int main(int argc, char** argv) {
  try {
    const std::vector<std::string> arguments(argv + 1, argv + argc);
    ABSL_CHECK_EQ(arguments.size(), 3U);
    const auto read = [&](size_t index) {
      return torchd::ParseJson(torchd::ReadFile(arguments[index]).value()).value();
    };
    const torchd::Tokenizer tokenizer(read(0));
    const std::vector<std::string> texts = read(1);
    const absl::Time start = absl::Now();
    const absl::Time end = start + absl::Seconds(std::stod(arguments[2]));
    size_t tokens = 0;
    int passes = 0;
    for (; absl::Now() < end; ++passes) {
      tokens = 0;
      for (const std::string& text : texts) {
        const std::vector<torchd::Token> cut = tokenizer.Cut(text);
        tokens += tokenizer.Frame(std::array{std::span(cut)}, {}).tokens.size();
      }
    }
    std::cout << tokens << ' ' << passes / absl::ToDoubleSeconds(absl::Now() - start) << '\n';
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
