# Each folder is a target, and links only to those above it.

torchd_library(torchd_format
  SOURCES format/annotations.cc format/array_file.cc format/array_json.cc format/byte_source.cc
          format/chunks.cc format/derived_source.cc format/dtype.cc format/file_kind.cc
          format/finished_file.cc format/floats.cc format/json.cc format/model_layout.cc format/npy.cc format/output_file.cc format/pickle.cc
          format/pickled_tensor.cc format/r_layout.cc format/safetensors.cc
          format/safetensors_file.cc format/sha256.cc format/shards.cc format/strided.cc
          format/text.cc format/torch_save.cc format/units.cc
  DEPS absl::check absl::flat_hash_map absl::flat_hash_set absl::status_builder absl::statusor
       absl::str_format absl::strings absl::synchronization
       $<BUILD_INTERFACE:nlohmann_json::nlohmann_json> OpenSSL::Crypto simdjson::simdjson ZLIB::ZLIB)

torchd_library(torchd_tensor
  SOURCES tensor/allocator.cc tensor/block.cc tensor/buffer_pool.cc tensor/clone.cc tensor/cloner.cc
          tensor/convert.cc tensor/counters.cc tensor/device.cc tensor/distance.cc tensor/errors.cc
          tensor/kind.cc tensor/kind_tracking.cc tensor/ledger.cc tensor/operator_checks.cc tensor/run_guard.cc
          tensor/scope.cc
  DEPS torchd_format torch)

torchd_library(torchd_kernels
  SOURCES kernels/attention.cc kernels/convolution.cc kernels/epilogue.cc kernels/linear.cc
          kernels/loan.cc kernels/max_pool.cc kernels/precision.cc kernels/primitive.cc
          kernels/winograd.cc
  DEPS torchd_tensor)
target_link_libraries(torchd_kernels PRIVATE DNNL::dnnl OpenMP::OpenMP_CXX)
# Its loops are written to be vectorised, which needs leave to work out both sides of a choice.
target_compile_options(torchd_kernels PRIVATE $<$<CONFIG:Release>:-O3> -fno-trapping-math)

torchd_library(torchd_checkpoint
  SOURCES checkpoint/checkpoint.cc checkpoint/choice.cc checkpoint/declared_ties.cc
          checkpoint/diff.cc checkpoint/fit.cc checkpoint/name_matching.cc checkpoint/open.cc
          checkpoint/pairing.cc checkpoint/partial.cc checkpoint/tree.cc checkpoint/weights.cc
          checkpoint/zip_archive.cc
  DEPS torchd_tensor libzip::zip)

torchd_library(torchd_module
  SOURCES module/libraries.cc module/module.cc module/module_state.cc module/padding.cc
          module/signature.cc module/state_layout.cc module/value.cc module/aoti/call_spec.cc
          module/aoti/imports.cc module/aoti/input_rules.cc module/aoti/kernel_guards.cc
          module/aoti/package.cc module/aoti/runner.cc module/aoti/served_package.cc
          module/aoti/size_expression.cc module/aoti/size_guards.cc module/aoti/size_one.cc module/aoti/wrapper_source.cc
          module/eager/bert.cc module/eager/bert_encoder.cc module/eager/catalog.cc
          module/eager/clone.cc module/eager/fused.cc module/eager/hollow.cc module/eager/options.cc
          module/eager/resnet.cc module/eager/resnet_variant.cc module/eager/sentence_pooling.cc
          module/eager/served_eager.cc module/script/aliases.cc module/script/archive.cc module/script/binding.cc
          module/script/class_edit.cc module/script/freeze.cc module/script/graph_review.cc
           module/script/layouts.cc module/script/method.cc
          module/script/object_clone.cc module/script/optimize.cc module/script/packed_nodes.cc
          module/script/packing.cc module/script/rounding.cc module/script/row_mixing.cc module/script/script_module.cc module/script/script_state.cc
          module/script/served_script.cc module/script/state_reads.cc module/script/submodule_reads.cc
  DEPS torchd_checkpoint torchd_kernels re2::re2 ${CMAKE_DL_LIBS})

torchd_library(torchd_store
  SOURCES store/disk_reserve.cc store/event_log.cc store/file_system.cc store/local_store.cc store/records.cc
          store/scratch_blob.cc store/store.cc store/transient_store.cc
  DEPS torchd_checkpoint absl::absl_log absl::time)

torchd_library(torchd_serving
  SOURCES serving/activation.cc serving/activity.cc serving/answers.cc serving/crashes.cc serving/descriptions.cc serving/folder_description.cc serving/row_independence.cc serving/turn.cc serving/vetting.cc serving/auto_rollback.cc
          serving/background_pool.cc serving/batch_verdicts.cc serving/batching.cc serving/call.cc
          serving/census.cc serving/cgroup.cc serving/chunk_index.cc serving/config_json.cc
          serving/declared.cc serving/dispatcher.cc serving/downloads.cc serving/events.cc
          serving/execution.cc serving/folder_changes.cc serving/followed_checkpoints.cc
          serving/following.cc serving/gates.cc serving/idle_cores.cc
          serving/interface.cc serving/loader.cc serving/memory_budget.cc serving/model.cc
          serving/model_config.cc serving/model_source.cc serving/model_status.cc
          serving/numbered_folders.cc serving/optimization.cc serving/pacer.cc serving/padded.cc
          serving/positions.cc serving/prepare.cc serving/probes.cc serving/pushes.cc
          serving/recovery.cc serving/registry.cc serving/request_log.cc serving/retention.cc
          serving/rollout.cc serving/run.cc serving/scheduler.cc serving/shadow.cc serving/split.cc
          serving/stream.cc serving/swap.cc serving/threads.cc serving/trial.cc serving/version.cc
          serving/version_diff.cc serving/warm_up.cc
  DEPS torchd_module torchd_store absl::random_random Threads::Threads)
