# Each folder is a target, and links only to those above it.

torchd_library(torchd_format
  SOURCES format/array_file.cc format/array_json.cc format/byte_source.cc format/dtype.cc
          format/file_kind.cc format/floats.cc format/npy.cc format/safetensors.cc
          format/sha256.cc format/text.cc
  DEPS absl::check absl::flat_hash_set absl::status_builder absl::statusor absl::str_format
       absl::strings nlohmann_json::nlohmann_json OpenSSL::Crypto simdjson::simdjson)

torchd_library(torchd_tensor
  SOURCES tensor/allocator.cc tensor/block.cc tensor/buffer_pool.cc tensor/cloner.cc
          tensor/convert.cc tensor/counters.cc tensor/errors.cc tensor/ledger.cc tensor/scope.cc
  DEPS torchd_format absl::flat_hash_map absl::synchronization torch)

torchd_library(torchd_checkpoint
  SOURCES checkpoint/checkpoint.cc checkpoint/fit.cc checkpoint/name_matching.cc
          checkpoint/weights.cc
  DEPS torchd_tensor)

torchd_library(torchd_module
  SOURCES module/signature.cc module/state_layout.cc module/value.cc
          module/script/archive.cc module/script/binding.cc module/script/method.cc
          module/script/object_clone.cc module/script/script_module.cc
  DEPS torchd_checkpoint)

torchd_library(torchd_store
  SOURCES store/file_system.cc store/local_store.cc store/records.cc store/store.cc
  DEPS torchd_checkpoint absl::absl_log)

torchd_library(torchd_serving
  SOURCES serving/activation.cc serving/background_pool.cc serving/batch_verdicts.cc
          serving/batching.cc serving/call.cc serving/changes.cc
          serving/dispatcher.cc serving/execution.cc serving/interface.cc serving/loader.cc
          serving/model.cc serving/model_config.cc serving/model_source.cc serving/registry.cc
          serving/run.cc serving/scheduler.cc serving/swap.cc serving/threads.cc
          serving/warm_up.cc
  DEPS torchd_module torchd_store absl::time Threads::Threads)
