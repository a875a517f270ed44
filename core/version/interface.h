// A module's methods as clients see them: with the config's names, dtypes, shapes and kinds.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"

#include "core/base/status.h"
#include "core/base/text.h"
#include "core/config/model_config.h"
#include "core/module/signature.h"
#include "core/module/value.h"
#include "core/processing/processing.h"
#include "core/version/declared.h"

namespace torchd {

// Const methods are thread-safe. The config applies only to the default method.
class Interface {
 public:
  static absl::StatusOr<Interface> Create(std::vector<Signature> signatures,
                                          const ModelConfig& config);

  // The default method is first.
  const std::vector<Signature>& signatures() const { return signatures_; }

  const KindHierarchy& kinds() const { return kinds_; }

  // Null unless the config declares inputs or outputs for the method.
  const DeclaredBinding* BindingOf(std::string_view method) const {
    return !binding_.empty() && method == signatures_[0].method ? &binding_ : nullptr;
  }

  // Adds the tasks as methods, in place of any earlier tasks. A method of the module's own wins
  // over a task of the same name.
  void SetProcessing(std::shared_ptr<const Processing> processing);
  const std::shared_ptr<const Processing>& processing() const { return processing_; }
  // Null unless the method is a task.
  const Task* TaskOf(std::string_view method) const;
  // The method for a request that names none: a task if the request has an input `text` or `image`
  // that the default method lacks, and otherwise the empty name.
  std::string MethodFor(const auto& inputs) const {
    if (processing_->tasks.empty()) return "";
    return MethodForNames(NamesOf(inputs, [](const auto& input) { return input.name; }));
  }

  // An empty name means the default method.
  absl::StatusOr<const Signature*> Find(std::string_view method) const;

  // Checks a client's inputs, and gives them the module's names.
  absl::Status Accept(const Signature& signature, Values& inputs) const;

  // Like Accept, but for inputs that already have the module's names.
  absl::Status Check(const Signature& signature, Values inputs) const;

  // Checks the names of the outputs that a client wants, and returns the module's names for them.
  absl::StatusOr<std::vector<std::string>> AcceptWanted(const Signature& signature,
                                                        std::vector<std::string> wanted) const;
  // Drops the outputs that were not asked for. Both lists have public names.
  static absl::Status KeepWanted(const Signature& signature, std::span<const std::string> wanted,
                                 Values& outputs);

  // Gives outputs their public names, and the kinds that the config declares.
  absl::Status Present(const Signature& signature, Values& outputs) const;

  // Adds the inputs' types to a model's error, and types that are known to work: the signature's
  // examples, or else those of `answered`, an earlier request. Inputs have the module's names.
  absl::Status Explain(const absl::Status& failure, const Signature& signature,
                       const Values& inputs, const PlainValues* answered) const;

  // Records a successful call as the signature's examples. Both lists have the module's names.
  void Learn(std::string_view method, const PlainValues& inputs, const Values& outputs);

  // Discards the examples of the default method's inputs, once they turn out not to work.
  void ForgetExamples();

 private:
  using Names = absl::flat_hash_map<std::string, std::string>;

  std::string Renamed(const Signature& signature, const Names& names,
                      const std::string& name) const;

  // Whether `input` is `list` or a member of it, and the default method has no such input.
  bool IsOnlyForTasks(const std::string& list, std::string_view input) const;
  std::string MethodForNames(const std::vector<std::string>& inputs) const;

  std::vector<Signature> signatures_;  // the module's, and then the tasks'
  size_t module_methods_ = 0;
  std::shared_ptr<const Processing> processing_ = std::make_shared<Processing>();
  KindHierarchy kinds_;
  DeclaredBinding binding_;
  Names module_inputs_;  // by public name
  Names public_inputs_;  // by the module's name
  Names public_outputs_;
};

}  // namespace torchd
