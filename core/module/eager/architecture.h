// What torchd needs to serve a class of eager module. Public, but see register.h first.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "core/module/eager/options.h"
#include "core/module/signature.h"
#include "core/module/value.h"

namespace torch::nn {
class Module;
}

namespace torchd {

// What a module says about itself. '*' in a pattern stands for any run of characters.
struct Description {
  std::vector<ValueSpec> inputs;
  std::vector<ValueSpec> outputs;
  std::vector<std::string>
      optional_tensors;  // a checkpoint may lack these; a parameter is then empty
  std::vector<std::string> unused_tensors;  // a checkpoint may add these
  // Other names that a checkpoint may have for its tensors, written as for checkpoint.rename.
  std::map<std::string, std::string> aliases;
  std::vector<std::string> warnings;
  bool has_independent_rows = false;  // so batches need not be checked
};

// The functions are called from many threads, and may throw.
struct Architecture {
  std::function<std::shared_ptr<torch::nn::Module>(const Options&)> build;
  std::function<Description(const torch::nn::Module&)> describe;
  std::function<Values(torch::nn::Module&, const Values&)> forward;
  bool stateless = false;  // forward changes no member, so a clone can serve many requests
};

// `name` is what a config.json gives as its "architecture". Returns true.
bool RegisterArchitecture(const std::string& name, Architecture architecture);

}  // namespace torchd
