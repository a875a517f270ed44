torchd_library(torchd_client SOURCES cpp/client.cc cpp/output_file.cc DEPS torchd_proto)

torchd_executable(torchctl
  SOURCES cli/commands.cc cli/inputs.cc cli/main.cc cli/progress_bar.cc cli/report.cc cli/table.cc
  DEPS torchd_client CLI11::CLI11)
