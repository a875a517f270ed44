#include "core/module/padding.h"

#include <utility>

namespace torchd {
namespace {

thread_local std::span<const int64_t> current_lengths;

}  // namespace

RowLengths::RowLengths(std::vector<int64_t> lengths) : lengths_(std::move(lengths)) {
  current_lengths = lengths_;
}

RowLengths::~RowLengths() { current_lengths = {}; }

std::span<const int64_t> RowLengths::Current() { return current_lengths; }

}  // namespace torchd
