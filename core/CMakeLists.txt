# Each folder is a target, and includes only those above it. `./run lint` checks that.
set(TORCHD_FOLDER_PREFIX torchd)

torchd_folder(base
  SOURCES cgroup.cc json.cc text.cc units.cc
  DEPS absl::check absl::flat_hash_map absl::flat_hash_set absl::random_random absl::status_builder absl::statusor
       absl::str_format absl::strings absl::synchronization absl::time
       $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)

torchd_folder(format
  SOURCES annotations.cc array_file.cc array_json.cc arriving_file.cc assets.cc byte_source.cc
          checksum.cc chunks.cc
          derived_source.cc dtype.cc file_kind.cc finished_file.cc floats.cc model_layout.cc
          output_file.cc pickle.cc pickled_tensor.cc r_layout.cc safetensors.cc safetensors_file.cc
          sha256.cc shards.cc strided.cc torch_save.cc decompress.cc distributed_index.cc rds.cc
  DEPS torchd_base BZip2::BZip2 libdeflate::libdeflate_shared LibLZMA::LibLZMA OpenSSL::Crypto
       simdjson::simdjson ZLIB::ZLIB)
target_include_directories(torchd_format SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})

torchd_folder(tensor
  SOURCES allocator.cc background_pool.cc block.cc buffer_pool.cc clone.cc cloner.cc convert.cc
          copy_on_write.cc counters.cc distance.cc errors.cc kind.cc kind_tracking.cc ledger.cc
          memory_budget.cc operator_checks.cc pacer.cc prefault.cc run_guard.cc scope.cc
          shared_buffers.cc side_by_side.cc threads.cc
  DEPS torchd_format torch absl::absl_log)

torchd_folder(checkpoint
  SOURCES checkpoint.cc choice.cc declared_ties.cc diff.cc fit.cc name_matching.cc open.cc
          pairing.cc partial.cc tree.cc weights.cc zip_archive.cc distributed.cc fragments.cc
          r_checkpoint.cc weight_norm.cc
  DEPS torchd_tensor libzip::zip re2::re2)

torchd_folder(adapter
  SOURCES adapter.cc lora_config.cc merge.cc
  DEPS torchd_checkpoint)

torchd_folder(store
  SOURCES compaction.cc disk_reserve.cc event_log.cc extents.cc file_system.cc local_store.cc
          moves.cc records.cc scratch_blob.cc sharing.cc store.cc transient_store.cc
  DEPS torchd_checkpoint)

torchd_folder(kernels
  SOURCES attention.cc convolution.cc copies.cc cpu.cc crossing.cc elements.cc epilogue.cc linear.cc loan.cc low_rank.cc
          matmul.cc norms.cc onednn.cc panels.cc pooling.cc precision.cc recurrent.cc rows.cc
          tensors.cc upsampling.cc weights.cc winograd.cc
  DEPS torchd_tensor)
target_link_libraries(torchd_kernels PRIVATE DNNL::dnnl OpenMP::OpenMP_CXX)
target_compile_options(torchd_kernels PRIVATE $<$<CONFIG:Release>:-O3> -fno-math-errno)
# These are optimised in every build, since nothing in them may be left out of line.
set(simd attention.cc channels.cc crossing.cc finish.cc kernels.cc operands.cc product.cc rows.cc
         winograd.cc)
list(TRANSFORM simd PREPEND kernels/simd/)
foreach(level v4 v3)
  add_library(torchd_simd_${level} OBJECT)
  torchd_configure(torchd_simd_${level} SOURCES ${simd})
  target_compile_options(torchd_simd_${level} PRIVATE
    -march=x86-64-${level} -O3 -ffp-contract=fast -fno-math-errno -fno-trapping-math)
  target_sources(torchd_kernels PRIVATE $<TARGET_OBJECTS:torchd_simd_${level}>)
  if(NOT TORCHD_SANITIZE)
    add_custom_command(TARGET torchd_kernels POST_BUILD VERBATIM COMMAND_EXPAND_LISTS
      COMMAND sh ${PROJECT_SOURCE_DIR}/cmake/check_simd.sh ${CMAKE_NM} $<TARGET_OBJECTS:torchd_simd_${level}>)
  endif()
endforeach()

torchd_folder(module
  SOURCES libraries.cc module.cc module_state.cc signature.cc state_layout.cc value.cc
          call_spec.cc aoti/input_rules.cc aoti/kernel_guards.cc aoti/package.cc aoti/runner.cc
          aoti/served_package.cc aoti/size_expression.cc aoti/size_guards.cc aoti/size_one.cc
          aoti/wrapper_source.cc eager/clone.cc eager/fused.cc eager/hollow.cc eager/options.cc
          eager/registered.cc eager/served_eager.cc graph/aliases.cc graph/decompose.cc
          graph/freeze.cc
          graph/fusion.cc graph/layouts.cc graph/own_operators.cc graph/packed_nodes.cc
          graph/packing.cc graph/rounding.cc
          graph/row_mixing.cc script/archive.cc script/binding.cc script/class_edit.cc
          script/graph_review.cc script/method.cc script/object_clone.cc script/prepared_script.cc
          script/script_module.cc script/script_state.cc script/served_script.cc
          script/state_reads.cc script/stray_weights.cc weights/blueprint.cc weights/held_weights.cc
          weights/layer_recipe.cc weights/slots.cc weights/weight_reader.cc
          program/archive.cc program/expression.cc program/inputs.cc program/numbers.cc
          program/operator_calls.cc program/own_operators.cc program/schema.cc
          program/served_program.cc program/translation.cc
  DEPS torchd_checkpoint torchd_kernels ${CMAKE_DL_LIBS})

torchd_folder(models
  SOURCES transformer/embeddings.cc transformer/families.cc transformer/image_families.cc
          transformer/stack.cc transformer/text_families.cc transformer/transformer.cc
          catalog.cc descriptions.cc folder_description.cc parts.cc sentence_steps.cc settings.cc
          transformers_resnet.cc resnet.cc resnet_variant.cc
  DEPS torchd_module)

torchd_folder(processing
  SOURCES feed.cc processing.cc task.cc image/apply.cc image/decode.cc image/jpeg.cc
          image/png.cc image/recipe.cc image/webp.cc tasks/arguments.cc tasks/embed.cc tasks/items.cc
          tasks/labels.cc tasks/scores.cc tasks/tag.cc tasks/tokenize.cc
  DEPS torchd_models)
# The tokenizer is a target of its own, as it needs no LibTorch.
set(tokenizer added_tokens.cc bpe.cc charsmap.cc classes.cc folder_tokenizer.cc normalizers.cc
  pattern.cc post_processor.cc pre_tokenizers.cc tokenizer.cc unicode.cc unigram.cc word_model.cc
  word_piece.cc)
list(TRANSFORM tokenizer PREPEND processing/tokenizer/)
torchd_library(torchd_tokenizer SOURCES processing/assets.cc ${tokenizer} DEPS torchd_format)
target_link_libraries(torchd_tokenizer PRIVATE ICU::uc ${ONIGURUMA_LIBRARY})
target_link_libraries(torchd_processing PUBLIC torchd_tokenizer
  PRIVATE JPEG::JPEG PNG::PNG WebP::webpdemux WebP::webp)

torchd_folder(config
  SOURCES config_json.cc model_config.cc
  DEPS torchd_module torchd_store)

torchd_folder(version
  SOURCES accuracy.cc activity.cc answers.cc batch_verdicts.cc batching.cc declared.cc interface.cc padded.cc
          positions.cc prober.cc probes.cc row_independence.cc run.cc version.cc
  DEPS torchd_config torchd_processing)

torchd_folder(loading
  SOURCES base_weights.cc crashes.cc draft.cc early_weights.cc export.cc forms.cc gates.cc
          head_start.cc loader.cc module_kinds.cc narrowing.cc optimization.cc own_weights.cc
          real_inputs.cc stored_files.cc tasks.cc terms.cc
          version_files.cc vetting.cc warm_up.cc
  DEPS torchd_adapter torchd_models torchd_version)

torchd_folder(rollout
  SOURCES retention.cc routing.cc split.cc trial.cc
  DEPS torchd_version)

torchd_folder(dispatch
  SOURCES call.cc dispatcher.cc execution.cc idle_cores.cc preparers.cc request_log.cc
          scheduler.cc shadow.cc stream.cc task_call.cc task_calls.cc
  DEPS torchd_rollout absl::clock_interface Threads::Threads)

torchd_folder(serving
  SOURCES census.cc committer.cc events.cc housekeeper.cc model.cc model_status.cc planners.cc
          prepare.cc registry.cc resident_set.cc restorer.cc retries.cc router.cc trial_judge.cc
          turn.cc version_diff.cc version_host.cc
  DEPS torchd_dispatch torchd_loading)

torchd_folder(transfer
  SOURCES chunk_index.cc downloads.cc
  DEPS torchd_serving)
