// bench_loop MODULE REQUEST_FILE ROWS LOOPS THREADS SECONDS: calls a TorchScript file directly, on
// a serialised PredictRequest's inputs repeated ROWS times, in LOOPS loops of THREADS threads each.
// Prints the rows answered each second.
#include <barrier>
#include <iostream>
#include <numeric>
#include <string>
#include <thread>
#include <vector>

#include "absl/log/absl_check.h"
#include "absl/time/clock.h"
#include "torch/csrc/jit/serialization/import.h"

#include "core/format/byte_source.h"
#include "core/tensor/convert.h"
#include "core/tensor/threads.h"
#include "proto/values.h"
#include "torchd/v1/inference.pb.h"

namespace {

void Run(const std::vector<std::string>& arguments) {
  torch::jit::Module module = torch::jit::load(arguments.at(1));
  torchd::v1::PredictRequest request;
  ABSL_CHECK(request.ParseFromString(torchd::ReadFile(arguments.at(2)).value()));
  const int rows = std::stoi(arguments.at(3));
  std::vector<c10::IValue> inputs;
  for (const torchd::v1::Value& input : request.inputs()) {
    const at::Tensor row =
        torchd::ToTensor(std::get<torchd::Array>(torchd::FromProto(input).value().value)).value();
    inputs.emplace_back(row.repeat_interleave(rows, 0));
  }

  std::vector<double> rates(std::stoi(arguments.at(4)));
  std::barrier warmed(std::ssize(rates));
  const auto loop = [&](double* rate) {
    torchd::SetOperatorThreads(std::stoi(arguments.at(5)));
    const c10::InferenceMode inference;
    for (int run = 0; run < 4; ++run) module.forward(inputs);
    warmed.arrive_and_wait();
    const absl::Time start = absl::Now();
    int runs = 0;
    for (; absl::Now() - start < absl::Seconds(std::stod(arguments.at(6))); ++runs)
      module.forward(inputs);
    *rate = runs * rows / absl::ToDoubleSeconds(absl::Now() - start);
  };
  std::vector<std::thread> threads;
  threads.reserve(rates.size());
  for (double& rate : rates) threads.emplace_back(loop, &rate);
  for (std::thread& thread : threads) thread.join();
  std::cout << std::reduce(rates.begin(), rates.end()) << '\n';
}

}  // namespace

int main(int argc, char** argv) {
  try {
    Run({argv, argv + argc});
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
