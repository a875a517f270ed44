#include "server/triton/settings.h"

#include <algorithm>
#include <string_view>

#include "absl/strings/str_cat.h"

#include "core/base/text.h"

namespace torchd {
namespace {

// The checksum agent only checks the model's files. Any other agent may rewrite them.
bool IsChecksumAgent(const inference::Plugin& agent) { return agent.name() == "checksum"; }

}  // namespace

std::vector<std::string> Blockers(const inference::ModelConfig& config) {
  std::vector<std::string> blockers;
  const auto refuse = [&](bool is_set, const auto&... words) {
    if (is_set) blockers.push_back(absl::StrCat(words...));
  };
  const std::string_view platform = config.platform();
  const bool is_ensemble = config.has_ensemble_scheduling() || platform == "ensemble";
  refuse(is_ensemble, "ensemble_scheduling: it has no ensembles; call the steps from the client, ",
         "or script them as one module");
  refuse(!platform.empty() && platform != "pytorch_libtorch" && platform != "torch_aoti" &&
             platform != "ensemble",
         "platform ", Quote(platform), ": it runs only PyTorch models");
  refuse(!config.backend().empty() && config.backend() != "pytorch", "backend ",
         Quote(config.backend()), ": it runs only the backend 'pytorch'");
  refuse(config.runtime().ends_with(".py"), "runtime ", Quote(config.runtime()),
         ": it runs no Python");
  refuse(config.has_sequence_batching(),
         "sequence_batching: it has no sequences; a PredictStream call keeps a module's state");
  refuse(config.model_transaction_policy().decoupled(),
         "model_transaction_policy.decoupled: it gives one answer to each request");
  refuse(config.batch_input_size() > 0, "batch_input: it makes no inputs of its own");
  refuse(config.batch_output_size() > 0, "batch_output: it splits outputs only by rows");
  for (const inference::Plugin& agent : config.model_repository_agents().agents()) {
    refuse(!IsChecksumAgent(agent), "model_repository_agents: it does not run the agent ",
           Quote(agent.name()));
  }
  const auto check_tensor = [&](const auto& tensor) {
    refuse(tensor.is_shape_tensor(), "is_shape_tensor of ", Quote(tensor.name()),
           ": that is for TensorRT");
    refuse(tensor.is_non_linear_format_io(), "is_non_linear_format_io of ", Quote(tensor.name()),
           ": that is for TensorRT");
  };
  for (const inference::ModelInput& input : config.input()) {
    check_tensor(input);
    refuse(input.allow_ragged_batch(), "allow_ragged_batch of ", Quote(input.name()),
           ": it does not flatten inputs");
  }
  for (const inference::ModelOutput& output : config.output()) check_tensor(output);
  return blockers;
}

std::vector<std::string> IgnoredSettings(const inference::ModelConfig& config) {
  std::vector<std::string> ignored;
  const auto note = [&](bool is_set, std::string_view key, std::string_view instead = "") {
    if (is_set)
      ignored.push_back(absl::StrCat(key, " is ignored", instead.empty() ? "" : "; ", instead));
  };
  const bool wants_gpu = std::ranges::any_of(config.instance_group(), [](const auto& group) {
    return group.kind() == inference::ModelInstanceGroup::KIND_GPU || group.gpus_size() > 0;
  });
  note(config.instance_group_size() > 0, "instance_group",
       wants_gpu ? "the model runs on the CPU, unless a torchd.yaml sets `device`"
                 : "all models share the --workers");
  note(config.has_optimization(), "optimization");
  note(config.model_warmup_size() > 0, "model_warmup",
       "a version is warmed on zeros, or on a torchd.yaml's `samples`");
  note(config.response_cache().enable(), "response_cache");
  note(config.cc_model_filenames_size() > 0, "cc_model_filenames");
  note(config.metric_tags_size() > 0, "metric_tags");
  note(config.has_model_metrics(), "model_metrics");
  note(config.has_model_operations(), "model_operations", "--library loads operators");
  note(config.model_repository_agents().agents_size() > 0, "the checksum agent");
  note(!config.runtime().empty(), "runtime");

  std::vector<std::string> parameters;
  for (const auto& [name, value] : config.parameters()) parameters.push_back(name);
  std::ranges::sort(parameters);
  for (const std::string& name : parameters) note(true, "the parameter " + Quote(name));

  const inference::ModelDynamicBatching& batching = config.dynamic_batching();
  const inference::ModelQueuePolicy& queue = batching.default_queue_policy();
  note(config.has_dynamic_batching() && config.max_batch_size() == 0, "dynamic_batching",
       "max_batch_size is 0");
  note(batching.preferred_batch_size_size() > 0, "preferred_batch_size",
       "a batch takes what is waiting, up to max_batch_size");
  note(batching.preserve_ordering(), "preserve_ordering", "a stream's answers are always in order");
  note(batching.priority_queue_policy_size() > 0, "priority_queue_policy");
  note(queue.default_timeout_microseconds() > 0, "default_timeout_microseconds");
  note(queue.timeout_action() != inference::ModelQueuePolicy::REJECT, "timeout_action");
  return ignored;
}

}  // namespace torchd
