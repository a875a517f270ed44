// The config.json that an eager module is built from. Public; see docs/modules.md.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace torchd {

// Thread-safe and cheap to copy. It is read in constructors, so it throws: for a key that is absent
// and has no fallback, or whose value has another type. A null counts as absent.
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

  // An integer that is at least `least`.
  int64_t Size(const std::string& key, int64_t least = 1) const;
  int64_t Size(const std::string& key, int64_t least, int64_t fallback) const {
    return Has(key) ? Size(key, least) : fallback;
  }

  bool Has(const std::string& key) const;
  bool IsList(const std::string& key) const;
  std::vector<std::string> Keys() const;

  // Throws an error that names the key and its value.
  [[noreturn]] void Refuse(const std::string& key, std::string_view reason) const;

  // A top-level key that nothing has asked about is refused as unknown, unless this was called.
  void AllowUnknownKeys() const;
  std::vector<std::string> UnknownKeys() const;

 private:
  struct Node;

  explicit Options(std::shared_ptr<Node> node) : node_(std::move(node)) {}

  std::shared_ptr<Node> node_;
};

}  // namespace torchd
