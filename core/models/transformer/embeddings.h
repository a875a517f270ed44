// Turns a request's token ids or pixels into a transformer's first hidden state. Internal to
// core/models.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "core/models/parts.h"
#include "core/models/transformer/spec.h"
#include "core/models/transformer/stack.h"
#include "core/module/signature.h"
#include "core/module/value.h"

namespace torchd {

class Embeddings {
 public:
  // May throw.
  static std::unique_ptr<const Embeddings> Create(Parts& parts, const TowerSpec& tower);
  virtual ~Embeddings() = default;

  // The first one is required, and the others are optional.
  virtual std::vector<ValueSpec> inputs() const = 0;

  // Leaves `lengths` empty. Throws an error that names any input that is wrong.
  // REQUIRES: the first of inputs() is given.
  virtual Stack::Inputs Embed(const Values& given) const = 0;
};

// Undefined if the input is absent or None.
at::Tensor TensorNamed(const Values& inputs, std::string_view name);

}  // namespace torchd
