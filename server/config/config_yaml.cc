#include "server/config/config_yaml.h"

#include <algorithm>
#include <map>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "yaml-cpp/yaml.h"

#include "core/base/json.h"
#include "core/base/text.h"
#include "core/base/units.h"
#include "core/config/fields.h"
#include "core/format/nested.h"
#include "server/config/yaml_documents.h"
#include "server/config/yaml_nodes.h"
#include "server/config/yaml_values.h"

namespace torchd {
namespace {

using fields::Form;

// The value of one key.
struct Given {
  YAML::Node node;
  std::string key;  // dotted
  fields::Traits traits;

  absl::Status MustBe(std::string_view what) const {
    return Expected(node, key.empty() ? "the config" : key, what);
  }
  absl::Status Check(bool is_right, std::string_view what) const {
    return is_right ? absl::OkStatus() : MustBe(what);
  }
};

absl::Status ReadScalar(const Given& given, int64_t& number) {
  if (absl::SimpleAtoi(given.node.Scalar(), &number)) return absl::OkStatus();
  if (given.traits.form == Form::kShape) return given.MustBe("whole numbers, with -1 for any size");
  if (given.traits.form != Form::kBytes) return given.MustBe("a whole number");
  const std::optional<uint64_t> size = ParseSize(given.node.Scalar());
  number = static_cast<int64_t>(size.value_or(0));
  return given.Check(size.has_value(), "a size, such as 64MB or 64MiB");
}

absl::Status ReadScalar(const Given& given, double& number) {
  std::string_view text = given.node.Scalar();
  const double scale = absl::ConsumeSuffix(&text, "%") ? 100 : 1;
  if (!absl::SimpleAtod(text, &number) && !YAML::convert<double>::decode(given.node, number))
    return given.MustBe("a number");
  number /= scale;
  return absl::OkStatus();
}

absl::Status ReadScalar(const Given& given, bool& truth) {
  return given.Check(YAML::convert<bool>::decode(given.node, truth), "true or false");
}

absl::Status ReadScalar(const Given& given, absl::Duration& duration) {
  const std::optional<absl::Duration> time = ParseTime(given.node.Scalar());
  if (time) duration = absl::Trunc(*time, absl::Nanoseconds(1));
  if (given.traits.form == Form::kMilliseconds)
    duration = absl::Ceil(duration, absl::Milliseconds(1));
  return given.Check(time.has_value(), "a time with its unit, such as 2ms, 10m or 30d");
}

// Empty text leaves the default.
absl::Status ReadScalar(const Given& given, std::string& text) {
  if (!given.node.Scalar().empty()) text = given.node.Scalar();
  if (given.traits.form == Form::kAnyCase) absl::AsciiStrToLower(&text);
  return given.Check(given.node.IsScalar(), "a single value");
}

absl::Status ReadScalar(const Given& given, DType& dtype) {
  if (!given.node.IsScalar()) return given.MustBe("a single value");
  const absl::StatusOr<DType> parsed = ParseDType(given.node.Scalar());
  dtype = parsed.value_or(dtype);
  return At(given.node, Annotate(parsed.status(), Printable(given.key)));
}

absl::Status ReadScalar(const Given& given, Precision& precision) {
  std::string name(Name(precision));
  ABSL_RETURN_IF_ERROR(ReadScalar(given, name));
  const std::optional<Precision> parsed = PrecisionFromName(name);
  precision = parsed.value_or(precision);
  if (parsed && parsed != Precision::kInt7) return absl::OkStatus();
  return At(given.node,
            InvalidArgument(given.key, " must be fp32, bf16, int8 or auto, not ", Quote(name)));
}

template <typename T>
void Turn(bool on, T& section) {
  if (!on) section = T();
  if constexpr (std::is_same_v<T, AutoRollbackConfig>) section.enabled = on;
  if constexpr (std::is_same_v<T, BatchingConfig>) {
    if (on && section.max_size == 0) section.max_size = kDefaultBatchSize;
  }
}

// Empty if T is not a section.
template <typename T>
std::vector<std::string> KeysOf(const T& section) {
  std::vector<std::string> keys;
  fields::ForEach(section, [&](const auto& field, const auto& /*value*/) {
    if (field.form != Form::kNotAKey) keys.emplace_back(field.key);
  });
  return keys;
}

absl::Status UnknownKey(const YAML::Node& key, const std::vector<std::string>& keys,
                        std::string_view section_with_key = "") {
  const std::string hint = section_with_key.empty()
                               ? DidYouMean(key.Scalar(), keys)
                               : absl::StrCat(" (did you mean it under '", section_with_key, "'?)");
  return At(key, InvalidArgument("unknown key ", Quote(key.Scalar()), hint,
                                 "; the keys here are: ", QuoteList(keys, keys.size())));
}

template <typename T>
bool HasKey(const T& section, const std::string& key) {
  if constexpr (fields::Optional<T>) return HasKey(typename T::value_type(), key);
  return std::ranges::count(KeysOf(section), key) > 0;
}

class TreeReader {
 public:
  TreeReader(ModelConfig& config, bool is_json) : config_(config), is_json_(is_json) {}

  absl::Status ReadRoot(const YAML::Node& root, FileReader read_file) {
    ABSL_RETURN_IF_ERROR(Read({root}, config_));
    config_.stated.gates = config_.stated.gates || config_.no_gates;
    // The values of samples and gates are read last, since they need the inputs' dtypes.
    std::map<std::string, DType> dtypes;
    for (const DeclaredValue& input : config_.declared.inputs) {
      if (input.dtype) dtypes[input.name] = *input.dtype;
    }
    for (const auto& [name, input] : config_.inputs) {
      if (input.dtype) dtypes[input.rename.empty() ? name : input.rename] = *input.dtype;
    }
    for (const auto& [given, values] : unread_) {
      const std::string_view role = given.traits.role;
      ABSL_ASSIGN_OR_RETURN(
          *values, ReadValues(given.node, role,
                              role.ends_with("input") ? dtypes : decltype(dtypes)(), read_file));
    }
    return absl::OkStatus();
  }

 private:
  template <typename T>
  absl::Status Read(const Given& given, T& value) {
    if constexpr (std::is_same_v<T, PlainValues>) {
      unread_.emplace_back(given, &value);
      return absl::OkStatus();
    } else if constexpr (fields::Section<T>) {
      return ReadSection(given, value);
    } else if constexpr (fields::Optional<T>) {
      ABSL_RETURN_IF_ERROR(Read(given, value ? *value : value.emplace()));
      const bool is_off = given.traits.form == Form::kSwitch && !given.node.template as<bool>(true);
      if (is_off || (given.traits.form == Form::kShape && Members(given.node).empty()))
        value.reset();
      return absl::OkStatus();
    } else if constexpr (fields::List<T>) {
      return ReadList(given, value);
    } else if constexpr (fields::Map<T>) {
      return ForEachKey(given.node, given.key, [&](const YAML::Node& key, const YAML::Node& node) {
        if (!key.IsScalar()) return Expected(key, given.key, "a single value");
        return Read({node, PathTo(given.key, key.Scalar()), given.traits}, value[key.Scalar()]);
      });
    } else {
      return ReadScalar(given, value);
    }
  }

  // Each member is laid over the member that the list already has in that place.
  template <typename T>
  absl::Status ReadList(const Given& given, std::vector<T>& list) {
    if (given.traits.form == Form::kParents && given.node.IsMap()) {
      return ForEachKey(given.node, given.key, [&](const YAML::Node& key, const YAML::Node& node) {
        return key.Scalar() == "parents" ? ReadList({node, given.key}, list)
                                         : UnknownKey(key, {"parents"});
      });
    }
    const std::vector<YAML::Node> members = Members(given.node);
    list.resize(members.size());
    for (size_t i = 0; i < members.size(); ++i)
      ABSL_RETURN_IF_ERROR(Read({members[i], given.key, given.traits}, list[i]));
    return absl::OkStatus();
  }

  template <typename T>
  absl::Status ReadSection(const Given& given, T& section) {
    if (given.traits.form == Form::kSwitch) {
      bool on = true;
      const bool is_bool = YAML::convert<bool>::decode(given.node, on);
      Turn(on, section);
      if (is_bool) return absl::OkStatus();
    }
    const std::vector<std::string> keys = KeysOf(section);
    if (given.traits.form == Form::kShorthand && given.node.IsScalar())
      return ReadKey(given.key, keys[0], given.node, section);
    if (!given.node.IsNull() && !given.node.IsMap())
      return given.MustBe("a mapping with any of the keys " + QuoteList(keys));
    return ForEachKey(given.node, given.key, [&](const YAML::Node& key, const YAML::Node& node) {
      if (std::ranges::count(keys, key.Scalar()) > 0)
        return ReadKey(given.key, key.Scalar(), node, section);
      std::string_view owner;
      fields::ForEach(section, [&](const auto& field, const auto& inner) {
        if (owner.empty() && field.form != Form::kNotAKey && HasKey(inner, key.Scalar()))
          owner = field.key;
      });
      return UnknownKey(key, keys, owner);
    });
  }

  template <typename T>
  absl::Status ReadKey(const std::string& parent, const std::string& key, const YAML::Node& node,
                       T& section) {
    absl::Status status;
    fields::ForEach(section, [&]<typename Value>(const auto& field, Value& value) {
      // In YAML, `key:` with no value leaves text or a list unset, but is an error for a number.
      const bool null_is_unset = is_json_
                                     ? field.form != Form::kSwitch
                                     : fields::List<Value> || std::is_same_v<Value, Precision> ||
                                           std::is_same_v<Value, std::string>;
      if (field.key != key || (node.IsNull() && null_is_unset)) return;
      if (field.states != nullptr) config_.stated.*field.states = true;
      status = Read({node, PathTo(parent, key), field}, value);
    });
    return status;
  }

  ModelConfig& config_;
  const bool is_json_;
  std::vector<std::pair<Given, PlainValues*>> unread_;
};

YAML::Node NodeOf(const nlohmann::json& json) {
  YAML::Node node(json.is_object()  ? YAML::NodeType::Map
                  : json.is_array() ? YAML::NodeType::Sequence
                                    : YAML::NodeType::Null);
  if (json.is_structured()) {
    for (const auto& [key, member] : json.items())
      json.is_object() ? node.force_insert(key, NodeOf(member)) : node.push_back(NodeOf(member));
  } else if (!json.is_null()) {
    node = json.is_string() ? json.get<std::string>() : json.dump();
    if (json.is_string()) node.SetTag("!");  // as quoted YAML has
  }
  return node;
}

// Adds the line number to an error from Validate.
absl::Status AtItsKey(const YAML::Node& root, const absl::Status& status) {
  const std::string path(status.GetPayload(kRefusedKey).value_or(absl::Cord()));
  YAML::Node node = root;
  for (const std::string_view key : absl::StrSplit(path, '.')) {
    if (!node.IsMap() || !std::as_const(node)[std::string(key)]) return status;
    node.reset(std::as_const(node)[std::string(key)]);
  }
  return At(node, status);
}

bool IsIndentedWithTab(std::string_view text, int line_number) {
  const std::vector<std::string_view> lines = absl::StrSplit(text, '\n');
  if (line_number < 0 || line_number >= std::ssize(lines)) return false;
  const std::string_view line = lines[line_number];
  return absl::StrContains(line.substr(0, line.find_first_not_of(" \t")), '\t');
}

absl::StatusOr<ModelConfig> Parse(const std::string& lines, FileReader read_file,
                                  ModelConfig config) {
  try {
    std::vector<YAML::Node> documents = LoadDocuments(lines);
    if (documents.empty()) documents.emplace_back(YAML::NodeType::Null);
    if (documents.size() > 1)
      return At(documents[1], InvalidArgument("a second YAML document starts here"));
    ABSL_RETURN_IF_ERROR(TreeReader(config, /*is_json=*/false).ReadRoot(documents[0], read_file));
    ABSL_RETURN_IF_ERROR(AtItsKey(documents[0], Validate(config)));
    return config;
  } catch (const YAML::Exception& error) {
    return InvalidArgument(
        "line ", error.mark.line + 1, ": not valid YAML: ", Printable(error.msg),
        IsIndentedWithTab(lines, error.mark.line) ? "; indent with spaces, not tabs" : "");
  }
}

}  // namespace

absl::StatusOr<ModelConfig> ParseConfigYaml(const std::string& text, FileReader read_file,
                                            const ModelConfig& base) {
  const std::string lines = WithPlainLineEnds(text);
  absl::StatusOr<ModelConfig> config = Parse(lines, read_file, base);
  const size_t odd_space = lines.find("\u00a0");
  if (config.ok() || odd_space == std::string::npos) return config;
  return absl::Status(config.status().code(),
                      absl::StrCat(config.status().message(), "; line ",
                                   std::ranges::count(lines.substr(0, odd_space), '\n') + 1,
                                   " has a no-break space, which YAML takes for a letter"));
}

absl::Status ReadConfigJson(std::string_view text, ModelConfig& config) {
  if (text.size() > kMaxConfigTextSize) {
    return InvalidArgument("the settings are larger than the limit of " +
                           HumanBytes(kMaxConfigTextSize));
  }
  ABSL_ASSIGN_OR_RETURN(const nlohmann::json json, ParseJson(text));
  return TreeReader(config, /*is_json=*/true).ReadRoot(NodeOf(json), [](const std::string& name) {
    return InvalidArgument(Quote(name) + " names a file; send the value itself");
  });
}

}  // namespace torchd
