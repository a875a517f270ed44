torchd_library(torchd_repository
  SOURCES repository/config_proto.cc repository/config_yaml.cc repository/discovery.cc
          repository/follower.cc repository/model_files.cc repository/model_folder.cc
          repository/repository.cc repository/sentence_modules.cc repository/shard_guard.cc
          repository/stamp.cc repository/yaml_nodes.cc repository/yaml_values.cc
  DEPS torchd_serving torchd_proto yaml-cpp::yaml-cpp)

torchd_library(torchd_grpc
  SOURCES grpc/admin_service.cc grpc/describe.cc grpc/health_service.cc grpc/inference_service.cc
          grpc/outbox.cc grpc/predict_codec.cc grpc/predict_stream.cc grpc/senders.cc grpc/server.cc
          grpc/status.cc grpc/uploads.cc
  DEPS torchd_repository torchd_health gRPC::grpc++_reflection)

torchd_library(torchd_http SOURCES http/server.cc DEPS torchd_format Threads::Threads)
target_include_directories(torchd_http SYSTEM PRIVATE ${BOOST_INCLUDE_DIR})

torchd_library(torchd_metrics
  SOURCES metrics/metrics.cc metrics/snapshot.cc
  DEPS torchd_serving prometheus-cpp::core)

torchd_library(torchd_daemon
  SOURCES address.cc daemon.cc logging.cc
  DEPS torchd_grpc torchd_http torchd_metrics absl::log_initialize absl::log_globals
       absl::log_sink_registry)

torchd_executable(torchd SOURCES main.cc DEPS torchd_daemon CLI11::CLI11)
# Libraries given to --library call into the daemon.
target_link_options(torchd PRIVATE LINKER:--dynamic-list=${CMAKE_CURRENT_SOURCE_DIR}/exports.list)
