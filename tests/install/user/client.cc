// Pushes a checkpoint, and prints the version that then answers, with its digit for a blank image.
#include "client/cpp/client.h"

#include <cstring>
#include <exception>
#include <iostream>

#include "proto/values.h"

int main(int argc, char** argv) try {
  if (argc != 3) return 2;
  const torchd::client::Client client(argv[1]);
  client.AwaitFleet(client.Push("digits", argv[2]).value(), absl::Minutes(1)).value();
  torchd::v1::PredictRequest request;
  request.set_model("digits");
  const torchd::Array blank{{torchd::DType::kF32, {1, 64}}, std::string(64 * sizeof(float), '\0')};
  *request.add_inputs() = torchd::ToProto({"x", blank});
  const torchd::v1::PredictResponse response = client.Predict(request).value();
  int64_t digit = 0;
  std::memcpy(&digit, std::string(response.outputs(0).tensor().data()).data(), sizeof(digit));
  std::cout << response.version() << ' ' << digit << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
