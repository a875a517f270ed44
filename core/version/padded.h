// Joins requests of different lengths, and cuts their answers back.
#pragma once

#include <cstdint>
#include <span>

#include "core/base/status.h"
#include "core/config/model_config.h"
#include "core/module/module.h"

namespace torchd {

// The config's padding, or the module's own if the config neither pads nor declares any input.
Padding PaddingOf(const ModelConfig& config, const Module& module);

// The size of the paddable inputs along their padded dimensions; 0 unless they all agree.
int64_t LengthOf(const Padding& padding, const Values& inputs);

// Concatenates the requests' rows, with padding. May throw.
// REQUIRES: the requests have the same batch key.
Values JoinRows(const Padding& padding, std::span<const Values* const> requests);

// For RowLengths. Empty if the requests are of one length, or the module has no use for them.
std::vector<int64_t> LengthsByRow(const Padding& padding, std::span<const Values* const> requests);

// Cuts the padded inputs down to `length`. May throw.
void Shorten(const Padding& padding, int64_t length, Values& inputs);

// Cuts one request's outputs from its batch's length to its own. May throw.
absl::Status Trim(const Padding& padding, int64_t from, int64_t to, Values& outputs);

}  // namespace torchd
