#include "core/module/eager/options.h"

#include <set>
#include <stdexcept>
#include <type_traits>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"

#include "core/base/json.h"
#include "core/base/status.h"
#include "core/base/text.h"

namespace torchd {

using Json = nlohmann::json;

struct Options::Node {
  Node(Json json, std::string prefix) : json(std::move(json)), prefix(std::move(prefix)) {}

  template <typename T>
  static T Convert(const Options& owner, const std::string& key, const Json& value) {
    const auto require = [&](bool holds, std::string_view what) {
      if (!holds) owner.Refuse(key, absl::StrCat("expected ", what));
    };
    if constexpr (std::is_same_v<T, Options>) {
      require(value.is_object(), "an object");
      return Options(std::make_shared<Node>(value, absl::StrCat(owner.node_->prefix, key, ".")));
    } else if constexpr (requires(T list) { list.emplace_back(*list.begin()); }) {
      require(value.is_array(), "a list");
      T list;
      for (const Json& member : value)
        list.push_back(Convert<typename T::value_type>(owner, key, member));
      return list;
    } else {
      if constexpr (std::is_same_v<T, bool>) require(value.is_boolean(), "true or false");
      if constexpr (std::is_same_v<T, double>) require(value.is_number(), "a number");
      if constexpr (std::is_same_v<T, std::string>) require(value.is_string(), "a string");
      if constexpr (std::is_same_v<T, int64_t>) {
        require(value.is_number_integer() &&
                    (!value.is_number_unsigned() || std::in_range<int64_t>(value.get<uint64_t>())),
                "a whole number");
      }
      return value.get<T>();
    }
  }

  const Json json;
  const std::string prefix;
  absl::Mutex mutex;
  std::set<std::string> asked ABSL_GUARDED_BY(mutex);
};

absl::StatusOr<Options> Options::Parse(std::string_view json) {
  ABSL_ASSIGN_OR_RETURN(Json parsed, ParsePythonJson(json));
  if (!parsed.is_object()) return InvalidArgument("it must hold a JSON object");
  return Options(std::make_shared<Node>(std::move(parsed), ""));
}

template <typename T>
T Options::Get(const std::string& key) const {
  if (!Has(key))
    throw std::invalid_argument(absl::StrCat("option ", Quote(node_->prefix + key), " is missing"));
  return Node::Convert<T>(*this, key, node_->json[key]);
}

template bool Options::Get(const std::string&) const;
template int64_t Options::Get(const std::string&) const;
template double Options::Get(const std::string&) const;
template std::string Options::Get(const std::string&) const;
template Options Options::Get(const std::string&) const;
template std::vector<int64_t> Options::Get(const std::string&) const;
template std::vector<double> Options::Get(const std::string&) const;
template std::vector<std::string> Options::Get(const std::string&) const;
template std::vector<Options> Options::Get(const std::string&) const;

int64_t Options::Size(const std::string& key, int64_t least) const {
  const auto size = Get<int64_t>(key);
  if (size < least) Refuse(key, absl::StrCat("expected at least ", least));
  return size;
}

bool Options::Has(const std::string& key) const {
  const absl::MutexLock lock(node_->mutex);
  node_->asked.insert(key);
  return node_->json.contains(key) && !node_->json[key].is_null();
}

bool Options::IsList(const std::string& key) const {
  return Has(key) && node_->json[key].is_array();
}

std::vector<std::string> Options::Keys() const {
  std::vector<std::string> keys;
  keys.reserve(node_->json.size());
  for (const auto& item : node_->json.items()) keys.push_back(item.key());
  return keys;
}

void Options::Refuse(const std::string& key, std::string_view reason) const {
  const std::string value = node_->json.value(key, Json()).dump();
  throw std::invalid_argument(absl::StrCat("option ", Quote(node_->prefix + key), " is ",
                                           Printable(value.substr(0, 80)),
                                           value.size() > 80 ? "..." : "", "; ", reason));
}

void Options::AllowUnknownKeys() const {
  for (const std::string& key : Keys()) Has(key);
}

std::vector<std::string> Options::UnknownKeys() const {
  std::vector<std::string> unknown;
  const absl::MutexLock lock(node_->mutex);
  for (std::string& key : Keys()) {
    if (!node_->asked.contains(key)) unknown.push_back(std::move(key));
  }
  return unknown;
}

}  // namespace torchd
