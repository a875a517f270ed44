torchd_library(torchd_client
  SOURCES cpp/client.cc cpp/connect.cc cpp/delta.cc cpp/offer.cc cpp/pull.cc cpp/push.cc
  DEPS torchd_proto)

torchd_executable(torchctl
  SOURCES cli/command_line.cc cli/commands.cc cli/completion.cc cli/endpoint.cc cli/inputs.cc
          cli/json_report.cc cli/main.cc cli/report.cc cli/rollout_report.cc cli/words.cc
  DEPS torchd_client CLI11::CLI11)
