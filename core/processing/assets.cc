#include "core/processing/assets.h"

#include <utility>

#include "core/format/assets.h"
#include "core/format/model_layout.h"

namespace torchd {

const nlohmann::json& JsonAt(const nlohmann::json& object, std::string_view key) {
  static const nlohmann::json none;
  const auto found = object.find(key);
  return found != object.end() ? *found : none;
}

Assets::Assets(std::map<std::string, std::string> files) : files_(std::move(files)) {
  if (const std::string* modules = Find("modules.json"))
    encoder_folder_ = SentenceFoldersIn(*modules).encoder;
}

const std::string* Assets::Find(const std::string& name) const {
  for (const std::string& path : {encoder_folder_ + name, name}) {
    if (const auto found = files_.find(path); found != files_.end()) return &found->second;
  }
  return nullptr;
}

nlohmann::json Assets::Json(const std::string& name) const {
  const std::string* text = Find(name);
  if (text == nullptr) return nlohmann::json::object();
  // The tokenizer's file is large, and Python does not write it.
  absl::StatusOr<nlohmann::json> json =
      name == "tokenizer.json" ? ParseJson(*text) : ParsePythonJson(*text);
  if (!json.ok()) Reject(name, ": ", json.status().message());
  const bool may_be_list = name == kLabelsFile || name == "modules.json";
  if (!json->is_object() && !may_be_list) Reject(name, ": it must hold a JSON object");
  return *std::move(json);
}

nlohmann::json Assets::EncoderSettings() const {
  for (const std::string name : kDescribingFiles) {
    if (!name.starts_with("sentence_")) continue;
    if (nlohmann::json settings = Json(name); !settings.empty()) return settings;
  }
  return nlohmann::json::object();
}

}  // namespace torchd
