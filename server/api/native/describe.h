// The engine's descriptions of models, as messages.
#pragma once

#include <string_view>

#include "core/serving/model.h"
#include "core/transfer/downloads.h"
#include "torchd/v1/admin.pb.h"

namespace torchd {

v1::ModelInfo DescribeModel(const Model& model, const ModelStatus& status);
v1::VersionInfo DescribeVersion(const Model& model, const VersionRecord& stored,
                                const ModelStatus& status);
v1::InspectModuleResponse DescribeModule(const Model& model, const ModuleReport& report);
v1::MethodInfo DescribeMethod(const Signature& signature);
v1::Change DescribeChange(std::string_view model, const ChangeResult& result);
v1::VersionDiff DescribeDiff(const VersionDiff& diff);
v1::ShadowReport DescribeShadow(const ShadowReport& report);
v1::Event DescribeEvent(const Event& event);

}  // namespace torchd
