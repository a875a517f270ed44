// A custom operator and a custom class, as a library that knows nothing of torchd has them.
#include <cstdint>
#include <cstdlib>

#include "ATen/core/Tensor.h"
#include "torch/custom_class.h"
#include "torch/library.h"

namespace {

struct Tally : torch::CustomClassHolder {
  explicit Tally(int64_t count) : count(count) {}

  int64_t Next() { return ++count; }

  int64_t count;
};

TORCH_LIBRARY(sample, library) {
  library.def("cube(Tensor x) -> Tensor");
  library.impl("cube", c10::DispatchKey::CPU, [](const at::Tensor& x) { return x.pow(3); });
  library.def("abort_on_zero(Tensor x) -> Tensor");
  library.impl("abort_on_zero", c10::DispatchKey::CPU, [](const at::Tensor& x) {
    if (!x.any().item<bool>()) std::abort();
    return x.clone();
  });
  library.class_<Tally>("Tally")
      .def(torch::init<int64_t>())
      .def("next", &Tally::Next)
      .def_pickle([](const c10::intrusive_ptr<Tally>& tally) { return tally->count; },
                  [](int64_t count) { return c10::make_intrusive<Tally>(count); });
}

}  // namespace
