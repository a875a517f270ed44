#include "core/module/aoti/wrapper_source.h"

#include <algorithm>
#include <map>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "c10/util/safe_numerics.h"
#include "re2/re2.h"

namespace torchd {
namespace {

using Counts = absl::flat_hash_map<std::string, int>;

// From `start` up to `end`; empty if there is no `start`.
std::string_view Section(std::string_view source, std::string_view start, std::string_view end) {
  const size_t from = source.find(start);
  if (from == std::string_view::npos) return {};
  return source.substr(from, source.find(end, from + start.size()) - from);
}

Counts CountMatches(std::string_view code, const RE2& pattern) {
  Counts counts;
  for (std::string name; RE2::FindAndConsume(&code, pattern, &name);) ++counts[name];
  return counts;
}

absl::Status Unreadable(std::string_view what) {
  return InvalidArgument("torchd cannot tell which inputs are safe for this package: ", what,
                         "; compile it with the PyTorch release that torchd was built with");
}

// The package's own checks know each dimension's size or range, but not how two are related.
absl::StatusOr<InputRule> ReadOwnChecks(std::string_view checks) {
  InputRule rule;
  std::string dtype;
  if (!RE2::PartialMatch(checks, R"(ConstantHandle (\w+) =)", &rule.name) ||
      !RE2::PartialMatch(checks, R"(_expected_dtype = aoti_torch_dtype_(\w+)\(\))", &dtype)) {
    return Unreadable("an input has no checks");
  }
  ABSL_ASSIGN_OR_RETURN(rule.dtype, ParseDType(dtype));
  const auto dimension = [&](uint16_t index) -> InputRule::Dimension& {
    if (rule.dimensions.size() <= index) rule.dimensions.resize(index + 1);
    return rule.dimensions[index];
  };
  uint16_t index = 0;
  int64_t bound = 0;
  for (std::string_view rest = checks;
       RE2::FindAndConsume(&rest, R"(if \((\d+) != \w+_size\[(\d+)\]\))", &bound, &index);) {
    dimension(index).size.evaluate = [bound](const Symbols&) { return bound; };
  }
  std::string sign;
  for (std::string_view rest = checks; RE2::FindAndConsume(
           &rest, R"(if \(\w+_size\[(\d+)\] ([<>]) (\d+)\))", &index, &sign, &bound);) {
    (sign == "<" ? dimension(index).least : dimension(index).most) = bound;
  }
  return rule;
}

// For an input with no size assertion: one that is empty, unused, or only viewed. Assumes that it
// is row-major, with the sizes that the code reads from it.
absl::Status InferLayout(std::string_view checks, std::string_view code, InputRule& rule,
                         WrapperFacts& facts) {
  const std::string& name = rule.name;
  bool is_known = true;
  bool is_empty = false;
  int64_t stride = 1;  // 0 once it is dynamic
  int dynamic_strides = 0;
  for (size_t i = rule.dimensions.size(); i-- > 0;) {
    int64_t checked = 0;
    RE2::PartialMatch(checks, absl::StrCat(R"(if \((\d+) != \w+_stride\[)", i, R"(\]\))"),
                      &checked);
    SizeExpression& size = rule.dimensions[i].size;
    const int64_t fixed = size.evaluate ? size.evaluate({}) : -1;
    is_known &= checked == stride || fixed == 1;
    if (stride == 0 && fixed != 1) ++dynamic_strides;
    is_empty |= fixed == 0;
    is_known &= !c10::mul_overflows(stride, std::max<int64_t>(fixed, 0), &stride);
    if (size.evaluate) continue;
    std::string symbol = absl::StrCat(name, ".", i);
    is_known &= RE2::PartialMatch(
        code, absl::StrCat(R"(int64_t ([su]\d+) = )", name, R"(_size\[)", i, R"(\];)"), &symbol);
    size = {[symbol](const Symbols& values) { return values.at(symbol); }, {symbol}};
  }
  // The code names a size "NAME_size_0" to derive a symbol from it.
  const bool is_read =
      RE2::PartialMatch(code, absl::StrCat(R"(\b)", name, R"((\.data_ptr|[,)]|_size_\d))"));
  if (is_empty || !is_read) return absl::OkStatus();
  facts.has_unordered_strides |= dynamic_strides > 1;
  if (is_known) return absl::OkStatus();
  return InvalidArgument(
      "torchd cannot tell which inputs are safe for this package, which uses ", name,
      " without stating its layout; if the model returns a view of an input, clone() it, and "
      "compile with size_asserts on, as is the default; PyTorch 2.11 states no layouts, so there "
      "inputs must be contiguous and share no dynamic size");
}

// Before a kernel first reads an input, the code asserts its sizes and strides in symbols.
absl::Status ReadLayout(std::string_view checks, std::string_view code, InputRule& rule,
                        WrapperFacts& facts) {
  const std::string& name = rule.name;
  std::string sizes;
  std::string strides;
  if (RE2::PartialMatch(
          code, absl::StrCat(R"(assert_size_stride\()", name, R"(, \{(.*?)\}, \{(.*?)\}, "input")"),
          &sizes, &strides)) {
    ABSL_ASSIGN_OR_RETURN(std::vector<SizeExpression> expressions, ParseSizeExpressions(sizes));
    ABSL_ASSIGN_OR_RETURN(rule.strides, ParseSizeExpressions(strides));
    rule.dimensions.resize(expressions.size());
    for (size_t i = 0; i < expressions.size(); ++i)
      rule.dimensions[i].size = std::move(expressions[i]);
    return absl::OkStatus();
  }
  return InferLayout(checks, code, rule, facts);
}

std::vector<PackageConstant> ReadConstants(std::string_view source, std::string_view code) {
  std::map<int, std::map<std::string, std::string>> fields;
  int index = 0;
  std::string field;
  const RE2 assignment(R"re(constants_info_\[(\d+)\]\.(\w+) = "?([^\n]*?)"?;\n)re");
  for (std::string value; RE2::FindAndConsume(&source, assignment, &index, &field, &value);)
    fields[index][field] = value;

  Counts mentions = CountMatches(code, R"((\w+))");
  Counts reads = CountMatches(code, R"(\(const [\w:]+\*\)\((\w+)\.data_ptr\(\)\))");
  const Counts kernel_writes = CountMatches(code, R"(\([\w:]+\*\)\((\w+)\.data_ptr\(\)\))");
  const Counts operator_writes = CountMatches(code, R"(aoti_torch_\w+_(?:out)?\((?:\w+\()*(\w+),)");
  std::vector<PackageConstant> constants;
  for (auto& [unused, info] : fields) {
    if (info["from_folded"] == "true") continue;
    PackageConstant& constant = constants.emplace_back(info["name"], info["original_fqn"]);
    if (info["type"].ends_with("::Parameter)")) constant.role = PackageConstant::Role::kParameter;
    if (info["type"].ends_with("::Buffer)")) constant.role = PackageConstant::Role::kBuffer;
    // The compiler reports "Unknown" if the name starts with a digit, as names in a Sequential do.
    if (info["type"].ends_with("::Unknown)") && absl::ascii_isdigit(constant.name[0]))
      constant.role = PackageConstant::Role::kBuffer;
    // Except for parameters, assume a write unless every use after the declaration is a read.
    const std::string& name = constant.variable;
    constant.may_be_written =
        kernel_writes.contains(name) || operator_writes.contains(name) ||
        (constant.role != PackageConstant::Role::kParameter && mentions[name] > reads[name] + 1);
  }
  return constants;
}

}  // namespace

absl::StatusOr<WrapperFacts> ReadWrapperSource(std::string_view source) {
  std::string code(
      Section(source, "void AOTInductorModel::run_impl(", "// AOTInductorModel::run_impl"));
  RE2::GlobalReplace(&code, "//.*", "");
  WrapperFacts facts;
  size_t input_count = 0;
  if (code.empty() || !RE2::PartialMatch(source, R"(: AOTInductorModelBase\((\d+),\s*(\d+),)",
                                         &input_count, &facts.output_count)) {
    return Unreadable("its source has an unknown form");
  }
  for (size_t i = 0; i < input_count; ++i) {
    const std::string_view checks =
        Section(source, absl::StrCat("static void check_input_", i, "("), "static ");
    ABSL_ASSIGN_OR_RETURN(facts.inputs.emplace_back(), ReadOwnChecks(checks));
    ABSL_RETURN_IF_ERROR(ReadLayout(checks, code, facts.inputs.back(), facts));
  }
  facts.constants = ReadConstants(source, code);
  facts.folds = absl::StrContains(source, ".from_folded = true;");
  facts.has_nonlinear_sizes =
      MultipliesSizes(code) ||
      RE2::PartialMatch(code, R"(div_floor_integer\([^;]*\bs\d+|\bs\d+\)* ?%)");
  // Kernels are named after the operators that they were made from.
  RE2::PartialMatch(code, "(native_dropout|batch_norm_legit_functional)", &facts.training_operator);
  return facts;
}

bool MultipliesSizes(std::string_view kernel_source) {
  return RE2::PartialMatch(kernel_source, R"(\bk?s\d+\)*\*\(*k?s\d+\b)");
}

}  // namespace torchd
