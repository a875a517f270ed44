// A version's assets in memory, and helpers for the code that reads them.
#pragma once

#include <map>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>

#include "absl/strings/str_cat.h"

#include "core/base/json.h"

namespace torchd {

// The code in core/processing throws its errors. Processing and Task turn them into statuses.
[[noreturn]] void Reject(const auto&... parts) {
  throw std::invalid_argument(absl::StrCat(parts...));
}

// Calls `function`, and puts `context` before the message of any error.
template <typename Function>
std::invoke_result_t<Function> Within(std::string_view context, const Function& function) {
  try {
    return function();
  } catch (const nlohmann::json::exception& error) {
    Reject(context, ": ", CauseOf(error));
  } catch (const std::invalid_argument& error) {
    Reject(context, ": ", error.what());
  }
}

// Null if `object` is not an object, or lacks the key.
const nlohmann::json& JsonAt(const nlohmann::json& object, std::string_view key);

// The key's value, or `fallback` if it is absent or null. Throws if it has another type.
template <typename T>
T JsonOr(const nlohmann::json& object, std::string_view key, T fallback) {
  const nlohmann::json& value = JsonAt(object, key);
  return value.is_null() ? std::move(fallback) : Within(key, [&] { return value.get<T>(); });
}

// A file is looked up in a sentence model's folder for its encoder, and then in the model's own.
class Assets {
 public:
  // The files' contents, by name within the model's folder.
  explicit Assets(std::map<std::string, std::string> files);

  const std::map<std::string, std::string>& files() const { return files_; }
  // Null if there is no such file.
  const std::string* Find(const std::string& name) const;
  // An empty object if there is no such file. Throws if the file must hold a JSON object, and does
  // not.
  nlohmann::json Json(const std::string& name) const;
  // The first of sentence-transformers' files of settings for the encoder that has any.
  nlohmann::json EncoderSettings() const;

 private:
  const std::map<std::string, std::string> files_;
  std::string encoder_folder_;
};

}  // namespace torchd
