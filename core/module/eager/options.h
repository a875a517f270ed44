// The config.json that an eager module is built from. Public; see docs/reference/modules.md.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace torchd {

// Thread-safe and cheap to copy. Constructors read it, so it throws: for a missing key with no
// fallback, or for a value of the wrong type. A null value counts as missing.
class Options {
 public:
  // `json` must be an object.
  static absl::StatusOr<Options> Parse(std::string_view json);

  // T is bool, int64_t, double, std::string or Options, or a std::vector of any but bool.
  template <typename T>
  T Get(const std::string& key) const;
  template <typename T>
  T Get(const std::string& key, const T& fallback) const {
    return Has(key) ? Get<T>(key) : fallback;
  }

  int64_t Size(const std::string& key, int64_t least = 1) const;
  int64_t Size(const std::string& key, int64_t least, int64_t fallback) const {
    return Has(key) ? Size(key, least) : fallback;
  }

  bool Has(const std::string& key) const;
  bool IsList(const std::string& key) const;
  std::vector<std::string> Keys() const;

  // Throws an error that names the key and its value.
  [[noreturn]] void Refuse(const std::string& key, std::string_view reason) const;

  // Unless this is called, a top-level key that the constructor never reads is refused as unknown.
  void AllowUnknownKeys() const;
  std::vector<std::string> UnknownKeys() const;

 private:
  struct Node;

  explicit Options(std::shared_ptr<Node> node) : node_(std::move(node)) {}

  std::shared_ptr<Node> node_;
};

}  // namespace torchd
