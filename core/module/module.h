// Runnable code, in three stages: a Module has code, a PreparedModule adds weights, and a Replica
// is one worker's clone of a PreparedModule. No method throws.
#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "core/base/status.h"
#include "core/checkpoint/checkpoint.h"
#include "core/checkpoint/state_spec.h"
#include "core/module/padding.h"
#include "core/module/signature.h"
#include "core/module/value.h"
#include "core/module/weights/blueprint.h"

namespace torchd {

// A deep clone: no write through it reaches anything else. Used by one thread at a time.
class Replica {
 public:
  explicit Replica(c10::Device device) : device_(device) {}
  virtual ~Replica() = default;

  // Takes inputs on any device, and returns outputs on the replica's device. The model may write to
  // `inputs`, and outputs may be views of its state. REQUIRES: `inputs` fit the method's signature,
  // and `hints.lengths` is empty unless the module's Padding::is_free.
  absl::StatusOr<Values> Run(std::string_view method, const Values& inputs,
                             const RunHints& hints = {});

  // Whether a run, even a failed one, may have changed the replica's state.
  virtual bool Modified() const = 0;

 private:
  // `inputs` are on the device. May throw.
  virtual absl::StatusOr<Values> Call(std::string_view method, const Values& inputs,
                                      const RunHints& hints) = 0;

  const c10::Device device_;
};

// Immutable and thread-safe. Holds the resident copy of the weights.
// REQUIRES: it outlives its replicas, and any output that is a view of their state.
class PreparedModule {
 public:
  explicit PreparedModule(HeldWeights weights) : weights_(std::move(weights)) {}
  virtual ~PreparedModule() = default;

  virtual absl::StatusOr<std::unique_ptr<Replica>> Clone() const = 0;

  const HeldWeights& weights() const { return weights_; }
  size_t packed_layers() const { return weights_.layers.size(); }

 private:
  const HeldWeights weights_;
};

// A module's structure, for people to read.
struct Inspection {
  struct Part {
    std::string path;  // empty for the root
    std::string type;
  };
  struct Method {
    std::string name;
    std::string schema;
    std::string graph;  // empty if the code is machine code
  };

  std::vector<Part> parts;  // each before its children
  std::vector<Method> methods;
};

// A reason to refuse a new module, unless its config accepts it.
struct Hazard {
  enum class Kind : uint8_t {
    kTrainMode,
    kUncheckedInputs,  // a request could give a wrong answer, or end the daemon
  };

  Kind kind;
  std::string reason;  // also says how to fix the module
};

// Immutable and thread-safe. Holds no parameters, so versions can share it.
// REQUIRES: it outlives what it prepares.
class Module {
 public:
  virtual ~Module() = default;

  virtual const StateLayout& layout() const = 0;
  const StateSpec& state_spec() const { return layout().spec(); }
  virtual const std::vector<Signature>& signatures() const = 0;
  virtual absl::StatusOr<Inspection> Inspect() const = 0;

  // The padding to use if the config declares none.
  virtual Padding padding() const { return {}; }

  // Problems that users should know about, but that do not prevent serving.
  virtual const std::vector<std::string>& warnings() const = 0;

  virtual std::vector<Hazard> hazards() const { return {}; }

  // The module as it was written. REQUIRES: `weights` has this module's layout.
  virtual absl::StatusOr<std::unique_ptr<PreparedModule>> Prepare(WeightReader& weights) const = 0;

  // Plans an optimised form. The caller must check its answers. UNIMPLEMENTED explains why the
  // module cannot be optimised; any other error is a failure.
  virtual absl::StatusOr<std::unique_ptr<Blueprint>> Optimize(WeightReader& /*weights*/) const {
    return Unimplemented("its code is compiled already");
  }
};

struct LoadedModule {
  std::shared_ptr<const Module> module;
  StateDict own_weights;  // those that came in the module's file
};

}  // namespace torchd
