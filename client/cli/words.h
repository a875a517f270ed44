// Small pieces of text that the reports share.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "torchd/v1/model.pb.h"

namespace torchd::cli {

// "MODEL_STATE_SERVING" -> "serving"
std::string Word(std::string_view enum_name);

std::string Shortened(std::string text, size_t size);
std::string NameOf(v1::DType dtype);
std::string TypeOf(const v1::TensorType& type);
std::string LocalTime(const google::protobuf::Timestamp& time);

// "1 tensor", "2 tensors"
std::string Counted(int64_t count, std::string_view noun);

}  // namespace torchd::cli
