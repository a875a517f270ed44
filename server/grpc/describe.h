// The engine's descriptions of models, as messages.
#pragma once

#include "core/serving/model.h"
#include "torchd/v1/admin.pb.h"

namespace torchd {

v1::ModelInfo DescribeModel(const Model& model, const ModelStatus& status);
v1::VersionInfo DescribeVersion(const VersionRecord& record, const ModelStatus& status);
v1::InspectModuleResponse DescribeModule(const ModuleReport& report, const ModelStatus& status);
v1::MethodInfo DescribeMethod(const Signature& signature);

}  // namespace torchd
