// The five tasks. Internal to core/processing.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "core/processing/assets.h"
#include "core/processing/task.h"

namespace torchd {

// One of the module's outputs, and the size of its last dimension.
struct Reading {
  std::string output;
  int64_t width = 0;
};

// Each may throw. For the first two, one of the Readings may have no output.
// With `pools`, the text's output has a vector for each token, and the assets say how to pool them.
Task EmbedTask(std::shared_ptr<const Feed> feed, const Assets& assets, const Reading& text,
               const Reading& image, bool pools);
Task ClassifyTask(std::shared_ptr<const Feed> feed, const Assets& assets, const Reading& text,
                  const Reading& image);
Task RerankTask(std::shared_ptr<const Feed> feed, const Assets& assets, const Reading& text);
Task TagTask(std::shared_ptr<const Feed> feed, const Assets& assets, const Reading& text);
Task TokenizeTask(std::shared_ptr<const Feed> feed);

// The names of `count` classes, from config.json or index_to_name.json, or else "LABEL_0" and so
// on. Throws if the assets name another number of them.
std::vector<std::string> LabelsIn(const Assets& assets, int64_t count);

// Whether a sentence model's pooling leaves out the prompt's tokens.
bool ExcludesPrompt(const Assets& assets);

}  // namespace torchd
