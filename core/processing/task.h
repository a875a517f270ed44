// A task is a method that a version's assets give it: embed, rerank, classify, tag or tokenize. It
// turns each text or image into a request for the module's default method, and the results into one
// answer. docs/reference/text-and-images.md lists the inputs and outputs.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

#include "core/module/signature.h"
#include "core/tensor/memory_budget.h"

namespace torchd {

class Arguments;
struct Feed;
class Items;

// Gathers one request's answer. Each task has its own kind. Its methods may throw.
class Answers {
 public:
  virtual ~Answers() = default;
  // `row` is the item's row of the module's output, in F32; undefined if the task runs no module.
  // Several threads may call this, each for another item.
  virtual void Take(size_t index, const at::Tensor& row) = 0;
  // Outputs that `is_wanted` rules out may be left out.
  virtual Values Finish(const std::function<bool(const std::string&)>& is_wanted) = 0;
};

// Immutable and thread-safe.
struct Task {
  Signature signature;  // its first output is the one that a shadow compares
  std::shared_ptr<const Feed> feed;
  // The module's outputs that it reads, by their public names. Both are empty for tokenize.
  std::string text_output;
  std::string image_output;
  bool uses_default_prompt = false;
  std::vector<std::string> labels;  // of the classes, if it has any
  std::function<std::unique_ptr<Answers>(const Task&, const Arguments&, Items&)> start;
};

// One request to a task. Call Prepare and then Take for each item, and then Finish. Several threads
// may work on it, each on another item. No method throws.
class TaskRun {
 public:
  // Checks the inputs, in time that is linear in their size.
  // REQUIRES: the arguments outlive the result.
  static absl::StatusOr<std::unique_ptr<TaskRun>> Start(const Task& task, const Values& inputs);
  TaskRun(const TaskRun&) = delete;
  TaskRun& operator=(const TaskRun&) = delete;
  ~TaskRun();

  size_t size() const;
  // The module's output that Take reads. If it is empty, the items need no run.
  const std::string& output() const;

  // The module's inputs for an item, by their public names.
  absl::StatusOr<Values> Prepare(size_t index, MemoryBudget& budget);
  absl::Status Take(size_t index, const Values& outputs);
  // May leave out what `wanted` does not name, unless that is empty.
  absl::StatusOr<Values> Finish(std::span<const std::string> wanted = {});

 private:
  TaskRun(const Task& task, const Values& inputs);

  const Task& task_;
  const std::unique_ptr<const Arguments> arguments_;
  const std::unique_ptr<Items> items_;
  const std::unique_ptr<Answers> answers_;
};

}  // namespace torchd
