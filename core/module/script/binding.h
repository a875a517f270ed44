// Converts between a method's schema and flat, named values. Internal to core/module/script.
#pragma once

#include <vector>

#include "ATen/core/function_schema.h"
#include "ATen/core/ivalue.h"

#include "core/base/status.h"
#include "core/module/signature.h"
#include "core/module/value.h"

namespace torchd {

// `examples` are arguments that the method is known to take, without `self`; there may be none.
Signature SignatureOf(const c10::FunctionSchema& schema, const c10::TypePtr& result_type,
                      const std::vector<c10::IValue>& examples);

// Appends the arguments after `self` to `stack`. May throw.
absl::Status BindArguments(const c10::FunctionSchema& schema, const Values& inputs,
                           std::vector<c10::IValue>& stack);

absl::StatusOr<Values> FlattenResult(const c10::TypePtr& type, const c10::IValue& result);

}  // namespace torchd
