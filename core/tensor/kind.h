// What a tensor's values mean, such as "spectrogram". Public; see docs/kinds.md.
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

  // Whether this is `other` or derives from it. Everything derives from no kind.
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

// REQUIRES, as do the next two: no other thread is using the tensor.
void SetKind(const at::TensorBase& tensor, Kind kind);

// From now on the tensor keeps whatever kind it has to itself. Modules do this to their parameters.
void MarkAsParameter(const at::TensorBase& tensor);

// Gives `to` the kind of `from`, and its mark.
void CopyKind(const at::TensorBase& from, const at::TensorBase& to);

// While it exists, this thread's operations give their results the most derived of their operands'
// kinds, and throw if two are unrelated. Without one, operations ignore kinds and cost no more.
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
