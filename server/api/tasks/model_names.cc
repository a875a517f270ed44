#include "server/api/tasks/model_names.h"

#include <vector>

#include "core/base/text.h"

namespace torchd::api {
namespace {

absl::StatusOr<ModelChoice> OnlyModelFor(const Registry& registry, const Caller& caller,
                                         Roles roles, std::string_view method) {
  ABSL_RETURN_IF_ERROR(caller.CheckForSomeModel(roles));
  std::vector<std::string> able;
  bool is_any_loading = false;
  for (const std::shared_ptr<Model>& model : registry.Models()) {
    if (!caller.May(roles, model->name())) continue;
    const std::shared_ptr<const ModelStatus> status = model->status();
    is_any_loading |= status->state == ModelState::kLoading;
    if (status->current() == nullptr) continue;
    const Interface& interface = status->current()->interface;
    if (method.empty() ? !interface.processing()->tasks.empty()
                       : interface.TaskOf(method) != nullptr)
      able.push_back(model->name());
  }
  // Until then, the model that answers might be just the first of several to be ready.
  if (is_any_loading) return Unavailable("the request names no model, and some are still loading");
  if (able.size() == 1) return ModelChoice{able[0]};
  if (able.empty())
    return NotFound("no model can ", method.empty() ? "take texts or images" : method);
  return InvalidArgument("several models can answer: ", QuoteList(able),
                         "; name one, as `model` in the body under /v1, and otherwise as "
                         "/models/NAME at the start of the path");
}

}  // namespace

absl::StatusOr<ModelChoice> ChooseModel(const Registry& registry, const Caller& caller, Roles roles,
                                        const std::string& name, std::string_view method) {
  if (name.empty()) return OnlyModelFor(registry, caller, roles, method);
  ModelChoice choice{name};
  if (const size_t colon = name.rfind(':');
      colon != std::string::npos && colon + 1 < name.size() && !registry.Has(name))
    choice = {name.substr(0, colon), name.substr(colon + 1)};
  ABSL_RETURN_IF_ERROR(caller.Check(roles, choice.model));
  return choice;
}

}  // namespace torchd::api
