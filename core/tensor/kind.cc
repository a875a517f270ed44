#include "core/tensor/kind.h"

#include <algorithm>
#include <ranges>
#include <set>
#include <utility>

#include "core/base/status.h"
#include "core/base/text.h"
#include "core/tensor/kind_tag.h"

namespace torchd {
namespace {

constexpr size_t kMaxKinds = 1024;

std::set<std::string> AncestorsOf(const std::string& name, const KindParents& parents) {
  std::set<std::string> ancestors;
  for (std::vector<std::string> open = {name}; !open.empty();) {
    const auto found = parents.find(open.back());
    open.pop_back();
    if (found == parents.end()) continue;
    for (const std::string& parent : found->second) {
      if (ancestors.insert(parent).second) open.push_back(parent);
    }
  }
  return ancestors;
}

void Retag(const at::TensorBase& tensor, Kind kind, bool is_parameter) {
  if (!tensor.defined()) return;
  tensor.unsafeGetTensorImpl()->set_backend_meta(
      c10::make_intrusive<KindTag>(std::move(kind), is_parameter));
}

bool IsMarked(const at::TensorBase& tensor) {
  const KindTag* tag = KindTag::Of(tensor);
  return tag != nullptr && tag->is_parameter;
}

}  // namespace

bool Kind::Derives(const Kind& other) const {
  return !other || (*this && std::ranges::binary_search(node_->lineage, other.node_->name));
}

absl::StatusOr<KindHierarchy> KindHierarchy::Create(const KindParents& parents) {
  std::set<std::string> names;
  for (const auto& [name, its_parents] : parents) {
    names.insert(name);
    names.insert(its_parents.begin(), its_parents.end());
  }
  if (names.contains("")) return InvalidArgument("a kind's name is empty");
  if (names.size() > kMaxKinds)
    return InvalidArgument("there are ", names.size(), " kinds; the limit is ", kMaxKinds);
  KindHierarchy hierarchy;
  for (const std::string& name : names) {
    std::set<std::string> lineage = AncestorsOf(name, parents);
    if (!lineage.insert(name).second)
      return InvalidArgument("kind ", Quote(name), " derives from itself");
    hierarchy.kinds_[name].node_ =
        std::make_shared<Kind::Node>(Kind::Node{name, {lineage.begin(), lineage.end()}});
  }
  return hierarchy;
}

std::vector<std::string> KindHierarchy::Names() const { return NamesOf(std::views::keys(kinds_)); }

absl::StatusOr<Kind> KindHierarchy::Find(std::string_view name) const {
  if (name.empty()) return Kind();
  if (const auto found = kinds_.find(name); found != kinds_.end()) return found->second;
  const std::vector<std::string> names = Names();
  return InvalidArgument("there is no kind ", Quote(name), DidYouMean(name, names),
                         "; `kinds` in the model's config declares: ", QuoteList(names));
}

Kind KindOf(const at::TensorBase& tensor) {
  KindTag* tag = KindTag::Of(tensor);
  return tag != nullptr ? tag->Effective()->kind : Kind();
}

void SetKind(const at::TensorBase& tensor, Kind kind) {
  if (kind || KindTag::Of(tensor) != nullptr) Retag(tensor, std::move(kind), IsMarked(tensor));
}

void MarkAsParameter(const at::TensorBase& tensor) {
  if (!IsMarked(tensor)) Retag(tensor, KindOf(tensor), true);
}

void CopyKind(const at::TensorBase& from, const at::TensorBase& to) {
  if (KindTag::Of(from) != nullptr || KindTag::Of(to) != nullptr)
    Retag(to, KindOf(from), IsMarked(from));
}

}  // namespace torchd
