# Each folder is a target, and includes only those above it. `./run lint` checks that.
set(TORCHD_FOLDER_PREFIX server)

torchd_folder(config
  SOURCES config_proto.cc config_yaml.cc yaml_documents.cc yaml_nodes.cc yaml_values.cc
  DEPS torchd_config torchd_proto yaml-cpp::yaml-cpp)

torchd_folder(folder
  SOURCES model_files.cc shard_guard.cc stamp.cc
  DEPS server_config torchd_serving)

torchd_folder(triton
  SOURCES config.cc folder.cc numbered_versions.cc settings.cc
  DEPS server_folder torchd_datatypes)

torchd_folder(bucket
  SOURCES blob_cache.cc bucket.cc bucket_store.cc compacted_blobs.cc envelope.cc fleet.cc
          manifest_watcher.cc roster.cc s3.cc stored_model.cc transfers.cc
  DEPS torchd_serving torchd_proto)
target_link_libraries(server_bucket PRIVATE aws-cpp-sdk-s3 aws-cpp-sdk-core AWS::aws-crt-cpp)

torchd_folder(source
  SOURCES bucket_follower.cc bucket_offers.cc disk_follower.cc progress.cc
  DEPS server_bucket server_folder)

torchd_folder(repository
  SOURCES discovery.cc folder_assets.cc folder_plan.cc folder_sync.cc hub_download.cc
          model_folder.cc repository.cc
  DEPS server_source server_triton)

torchd_folder(check
  SOURCES check.cc scratch.cc torchserve.cc trial_load.cc zip_file.cc
  DEPS server_repository libzip::zip)

torchd_folder(access
  SOURCES access.cc address.cc grants.cc secrets.cc slow_transfers.cc tls.cc
  DEPS server_config OpenSSL::SSL)

torchd_folder(http
  SOURCES connection.cc encoding.cc exchange.cc server.cc
  DEPS server_access Threads::Threads ZLIB::ZLIB)
target_include_directories(server_http SYSTEM PRIVATE ${BOOST_INCLUDE_DIR})

torchd_folder(metrics
  SOURCES memory.cc metrics.cc series.cc snapshot.cc
  DEPS torchd_serving torchd_proto prometheus-cpp::core)

torchd_folder(status
  SOURCES page.cc
  DEPS server_http server_metrics)
# The status page's files are built in.
foreach(name page.html page.css page.js try.js openapi.json)
  string(MAKE_C_IDENTIFIER ${name} variable)
  file(READ status/${name} ${variable})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS status/${name})
endforeach()
configure_file(status/files.h.in status_files.h @ONLY)
target_include_directories(server_status SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR})

torchd_folder(api
  SOURCES grpc_server.cc grpc/caller.cc grpc/health_service.cc grpc/outbox.cc grpc/predict_codec.cc
          grpc/status.cc native/admin_service.cc native/choose_files.cc native/describe.cc
          native/incoming_file.cc native/inference_service.cc native/predict_stream.cc
          native/senders.cc native/uploads.cc
          open_inference/catalog.cc open_inference/grpc_call.cc open_inference/grpc_service.cc
          open_inference/grpc_stream.cc open_inference/infer_call.cc open_inference/infer_json.cc
          open_inference/metadata.cc open_inference/outline.cc open_inference/rest_call.cc
          open_inference/tensors.cc
          http_routes.cc tasks/cohere.cc tasks/hugging_face.cc tasks/model_names.cc tasks/openai.cc
          tasks/task_http_call.cc tasks/task_routes.cc tasks/tei.cc tasks/torchserve.cc
          tasks/translation.cc
  DEPS server_repository server_status torchd_transfer torchd_health gRPC::grpc++_reflection)

torchd_executable(torchd
  SOURCES command_line.cc crash_report.cc daemon.cc logging.cc main.cc state_folder.cc
  DEPS server_api server_check CLI11::CLI11 absl::log_initialize absl::log_globals
       absl::log_sink_registry)
# Libraries given to --library call into the daemon.
target_link_options(torchd PRIVATE LINKER:--dynamic-list=${CMAKE_CURRENT_SOURCE_DIR}/exports.list)
foreach(target server_api server_status)
  target_compile_definitions(${target} PRIVATE TORCHD_VERSION="${PROJECT_VERSION}")
endforeach()
