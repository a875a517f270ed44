// Makes a torch::nn::Module servable. Public; see docs/reference/modules.md.
#pragma once

#include <memory>
#include <string>
#include <type_traits>
#include <vector>

#include "torch/nn/module.h"

#include "core/module/eager/architecture.h"
#include "core/module/eager/binding.h"
#include "core/module/eager/clone.h"

// Registers `Class` under its own name. The names of forward()'s arguments follow it.
//
// The class has one forward(), and a constructor that takes nothing or a `const torchd::Options&`.
// It may also have:
//   static constexpr bool kStateless = true;      forward() changes no member
//   void Describe(torchd::Description&) const;    adds to what forward()'s types tell
#define TORCHD_REGISTER_MODULE(Class, ...)                             \
  [[maybe_unused]] static const bool C10_ANONYMOUS_VARIABLE(kTorchd) = \
      ::torchd::RegisterArchitecture(#Class, ::torchd::ArchitectureOf<Class>(__VA_ARGS__))

namespace torchd {

template <typename Class, typename... Names>
Architecture ArchitectureOf(const Names&... argument_names) {
  using Forward = internal::ForwardBinding<decltype(&Class::forward)>;
  static_assert(sizeof...(Names) == Forward::kArity, "name each of forward()'s arguments");
  const std::vector<std::string> names = {static_cast<const char*>(argument_names)...};
  Architecture architecture;
  architecture.build = []([[maybe_unused]] const Options& options) {
    if constexpr (std::is_constructible_v<Class, const Options&>) {
      return std::make_shared<Class>(options);
    } else {
      return std::make_shared<Class>();
    }
  };
  architecture.describe = [names]([[maybe_unused]] const torch::nn::Module& module) {
    Description description;
    Forward::Describe(names, description.inputs, description.outputs);
    if constexpr (requires(const Class& self) { self.Describe(description); })
      dynamic_cast<const Class&>(module).Describe(description);
    return description;
  };
  architecture.forward = [names](torch::nn::Module& module, const Values& inputs) {
    return Forward::Call(dynamic_cast<Class&>(module), names, inputs);
  };
  if constexpr (requires { Class::kStateless; }) architecture.stateless = Class::kStateless;
  return architecture;
}

}  // namespace torchd
