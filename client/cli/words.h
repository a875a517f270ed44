// The pieces of text, and the tables, that the reports share.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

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

using Row = std::vector<std::string>;

// Aligned columns. Cells are made printable, so users' text cannot drive the terminal.
std::string FormatTable(std::vector<Row> rows);

}  // namespace torchd::cli
