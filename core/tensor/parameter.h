// Creates parameters in a way that keeps the scopes' accounting right.
#pragma once

#include <string>
#include <utility>

#include "ATen/core/Tensor.h"

#include "core/tensor/kind.h"
#include "core/tensor/scope.h"

namespace torchd {

// A leaf tensor that shares `tensor`'s buffer. No counter changes: the buffer keeps its scope, and
// is freed when both tensors are gone.
inline at::Tensor MakeParameter(const at::Tensor& tensor, bool requires_grad = true) {
  at::Tensor parameter = tensor.detach().set_requires_grad(requires_grad);
  SetKind(parameter, KindOf(tensor));
  MarkAsParameter(parameter);
  return parameter;
}

// Registers a parameter in a torch::nn::Module, and takes it out of its scope.
template <typename EagerModule>
at::Tensor& RegisterParameter(EagerModule& module, std::string name, const at::Tensor& parameter) {
  at::Tensor& registered =
      module.register_parameter(std::move(name), parameter, parameter.requires_grad());
  if (registered.has_storage()) DetachFromAnyScope(registered.storage());
  MarkAsParameter(registered);
  return registered;
}

}  // namespace torchd
