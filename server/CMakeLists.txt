torchd_library(torchd_yaml SOURCES yaml_documents.cc DEPS torchd_format yaml-cpp::yaml-cpp)

torchd_library(torchd_s3
  SOURCES bucket/bucket.cc bucket/s3.cc bucket/transfers.cc
  DEPS torchd_format absl::random_random absl::time Threads::Threads)
target_link_libraries(torchd_s3 PRIVATE aws-cpp-sdk-s3 aws-cpp-sdk-core AWS::aws-crt-cpp)

torchd_library(torchd_bucket
  SOURCES bucket/blob_cache.cc bucket/bucket_store.cc bucket/envelope.cc bucket/fleet.cc
          bucket/manifest_watcher.cc bucket/offers.cc bucket/roster.cc bucket/source_watcher.cc
          bucket/stored_model.cc
  DEPS torchd_s3 torchd_serving torchd_proto)

torchd_library(torchd_repository
  SOURCES repository/bucket_weights.cc
          repository/config_proto.cc repository/config_yaml.cc repository/discovery.cc
          repository/follower.cc repository/model_files.cc repository/model_folder.cc
          repository/repository.cc  repository/shard_guard.cc
          repository/stamp.cc repository/triton_config.cc repository/triton_folder.cc
          repository/triton_settings.cc repository/yaml_nodes.cc repository/yaml_values.cc
  DEPS torchd_bucket torchd_datatypes torchd_yaml)

torchd_library(torchd_check
  SOURCES check/check.cc check/scratch.cc check/torchserve.cc check/trial_load.cc check/zip_file.cc
  DEPS torchd_repository libzip::zip)

torchd_library(torchd_access
  SOURCES access/access.cc access/grants.cc access/secrets.cc access/tls.cc address.cc
          slow_transfers.cc
  DEPS torchd_format torchd_yaml OpenSSL::SSL absl::absl_log)

torchd_library(torchd_oip
  SOURCES oip/catalog.cc oip/infer_call.cc oip/metadata.cc oip/tensors.cc
  DEPS torchd_repository torchd_access)

torchd_library(torchd_metrics
  SOURCES metrics/memory.cc metrics/metrics.cc metrics/series.cc metrics/snapshot.cc
  DEPS torchd_serving torchd_proto prometheus-cpp::core)

torchd_library(torchd_grpc
  SOURCES grpc/admin_service.cc grpc/caller.cc grpc/describe.cc grpc/health_service.cc
          grpc/inference_service.cc grpc/open_call.cc grpc/open_service.cc grpc/open_stream.cc
          grpc/outbox.cc grpc/predict_codec.cc grpc/predict_stream.cc grpc/senders.cc grpc/server.cc
          grpc/status.cc grpc/uploads.cc
  DEPS torchd_oip torchd_metrics torchd_health gRPC::grpc++_reflection)

torchd_library(torchd_http
  SOURCES http/connection.cc http/encoding.cc http/exchange.cc http/server.cc
  DEPS torchd_access Threads::Threads ZLIB::ZLIB)
target_include_directories(torchd_http SYSTEM PRIVATE ${BOOST_INCLUDE_DIR})

torchd_library(torchd_rest
  SOURCES rest/infer_json.cc rest/outline.cc rest/rest_call.cc rest/routes.cc status/page.cc
  DEPS torchd_http torchd_oip torchd_metrics)
# The status page's files are built in.
foreach(type html css js)
  file(READ status/page.${type} page_${type})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS status/page.${type})
endforeach()
configure_file(status/files.h.in status_files.h @ONLY)
target_include_directories(torchd_rest SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR})

torchd_library(torchd_daemon
  SOURCES crash_report.cc daemon.cc logging.cc service_manager.cc state_folder.cc
  DEPS torchd_grpc torchd_rest absl::log_initialize absl::log_globals absl::log_sink_registry)

torchd_executable(torchd SOURCES command_line.cc main.cc DEPS torchd_daemon torchd_check CLI11::CLI11)
# Libraries given to --library call into the daemon.
target_link_options(torchd PRIVATE LINKER:--dynamic-list=${CMAKE_CURRENT_SOURCE_DIR}/exports.list)
foreach(target torchd_oip torchd_rest)
  target_compile_definitions(${target} PRIVATE TORCHD_VERSION="${PROJECT_VERSION}")
endforeach()
