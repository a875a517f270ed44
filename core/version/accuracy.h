// How near one form's answers are to another's, in the terms that users judge models by.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "core/config/model_config.h"
#include "core/module/value.h"

namespace torchd {

// The share of labels, and of a known classifier's top classes, that is kept by default.
inline constexpr double kDefaultClassesKept = 0.99;

// A row is what an output has at one index of its first dimension.
struct Accuracy {
  struct Share {
    int64_t kept = 0;
    int64_t all = 0;
  };

  bool Meets(const AccuracyConfig& bound) const;
  std::string ToString() const;

  // The lowest of any row of floats. A change in a row's length lowers it too. A row of only a few
  // scores is measured against how much such rows differ from each other.
  double cosine = 1;
  double mean_loss = 0;  // of the cosine, over the rows
  int64_t rows = 0;      // of the output that has the most
  Share top_classes;     // of rows of scores, in the output that keeps the fewest
  Share if_reversed;     // the same, had every error had the other sign
  Share labels;          // of integers, bools and strings
};

// Each of `answers` is for the same request as that of `references`. Scores are the two-dimensional
// outputs that are as wide as one of `class_counts`, or all of them if that is empty. May throw.
// REQUIRES: the tensors are dense and on the CPU.
Accuracy AccuracyOf(std::span<const Values> references, std::span<const Values> answers,
                    std::span<const int64_t> class_counts = {});

}  // namespace torchd
