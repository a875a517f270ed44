// What a tensor's values mean, such as "spectrogram". Public; see docs/reference/kinds.md.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "ATen/core/TensorBase.h"
#include "absl/status/statusor.h"

namespace torchd {

// Immutable and cheap to copy. Kinds are compared by name. The default is no kind.
class Kind {
 public:
  Kind() = default;

  explicit operator bool() const { return node_ != nullptr; }
  std::string_view name() const { return node_ != nullptr ? node_->name : std::string_view(); }

  // Whether this kind is `other` or derives from it. Always true if `other` is no kind.
  bool IsA(const Kind& other) const { return node_ == other.node_ || Derives(other); }

 private:
  friend class KindHierarchy;

  struct Node {
    std::string name;
    std::vector<std::string> lineage;  // itself and its ancestors, sorted
  };

  bool Derives(const Kind& other) const;

  std::shared_ptr<const Node> node_;
};

// Each kind's parents. A parent needs no entry of its own.
using KindParents = std::map<std::string, std::vector<std::string>>;

class KindHierarchy {
 public:
  static absl::StatusOr<KindHierarchy> Create(const KindParents& parents);

  bool empty() const { return kinds_.empty(); }
  std::vector<std::string> Names() const;

  // An empty name gives no kind.
  absl::StatusOr<Kind> Find(std::string_view name) const;

 private:
  std::map<std::string, Kind, std::less<>> kinds_;
};

Kind KindOf(const at::TensorBase& tensor);

// REQUIRES, here and for the next two functions: no other thread is using the tensor.
void SetKind(const at::TensorBase& tensor, Kind kind);

// Stops the tensor from passing its kind to results. Modules do this to their parameters.
void MarkAsParameter(const at::TensorBase& tensor);

// Copies the kind, and any mark from MarkAsParameter.
void CopyKind(const at::TensorBase& from, const at::TensorBase& to);

// While this object exists, each operation on the thread gives its results the most derived of its
// operands' kinds, and throws if two are unrelated. Otherwise operations ignore kinds, at no cost.
class KindTracking {
 public:
  explicit KindTracking(bool on = true);
  KindTracking(const KindTracking&) = delete;
  KindTracking& operator=(const KindTracking&) = delete;
  ~KindTracking();

  static bool IsOn();

 private:
  const bool was_on_;
};

}  // namespace torchd
