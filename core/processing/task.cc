#include "core/processing/task.h"

#include <algorithm>

#include "core/base/text.h"
#include "core/processing/tasks/items.h"
#include "core/tensor/errors.h"

namespace torchd {

TaskRun::TaskRun(const Task& task, const Values& inputs)
    : task_(task),
      arguments_(std::make_unique<Arguments>(task.signature, inputs)),
      items_(std::make_unique<Items>(
          *task.feed, *arguments_,
          Items::Habits{task.uses_default_prompt, task.text_output.empty()})),
      answers_(task.start(task, *arguments_, *items_)) {}

TaskRun::~TaskRun() = default;

absl::StatusOr<std::unique_ptr<TaskRun>> TaskRun::Start(const Task& task, const Values& inputs) {
  return CatchErrors([&]() -> absl::StatusOr<std::unique_ptr<TaskRun>> {
    return std::unique_ptr<TaskRun>(new TaskRun(task, inputs));
  });
}

size_t TaskRun::size() const { return items_->size(); }

const std::string& TaskRun::output() const {
  return items_->are_images() ? task_.image_output : task_.text_output;
}

absl::StatusOr<Values> TaskRun::Prepare(size_t index, MemoryBudget& budget) {
  absl::StatusOr<Values> inputs = CatchErrors([&]() -> absl::StatusOr<Values> {
    if (!items_->are_images()) items_->Encode(index);
    return output().empty() ? Values() : items_->ModuleInputs(index, budget);
  });
  if (inputs.ok()) return inputs;
  return Annotate(inputs.status(), items_->NameOf(index));
}

absl::Status TaskRun::Take(size_t index, const Values& outputs) {
  return CatchErrors([&] {
    at::Tensor row;
    if (!output().empty()) {
      const auto found = std::ranges::find(outputs, output(), &NamedValue::name);
      if (found == outputs.end() || found->tensor() == nullptr)
        return Internal("the module gave no tensor ", Quote(output()));
      row = found->tensor()->select(0, 0).to(at::kFloat);
    }
    answers_->Take(index, row);
    return absl::OkStatus();
  });
}

absl::StatusOr<Values> TaskRun::Finish(std::span<const std::string> wanted) {
  return CatchErrors([&]() -> absl::StatusOr<Values> {
    Values outputs = answers_->Finish([&](const std::string& list) {
      return wanted.empty() || std::ranges::any_of(wanted, [&](const std::string& name) {
               return IsWanted({&list, 1}, name);
             });
    });
    items_->AddCounts(outputs);
    return outputs;
  });
}

}  // namespace torchd
