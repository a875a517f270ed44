#include "core/tensor/operator_checks.h"

#include <algorithm>
#include <limits>
#include <memory>
#include <span>
#include <stdexcept>
#include <string_view>
#include <vector>

#include "ATen/Context.h"
#include "ATen/core/dispatch/Dispatcher.h"
#include "ATen/ops/arange.h"
#include "ATen/ops/result_type.h"
#include "ATen/ops/tensor.h"
#include "absl/base/no_destructor.h"
#include "absl/strings/str_cat.h"
#include "torch/library.h"

namespace torchd {
namespace {

// Every call passes this key, on any thread, and few operators have a kernel for it.
constexpr c10::DispatchKey kCheckKey = c10::DispatchKey::BackendSelect;

// The arguments of one call, by their names in the schema. An unknown name gives None.
class Arguments {
 public:
  Arguments(const c10::FunctionSchema& schema, const torch::jit::Stack& stack)
      : schema_(schema), stack_(stack) {}

  c10::IValue operator[](std::string_view name) const {
    const std::optional<int> index = schema_.argumentIndexWithName(name);
    return index ? stack_[stack_.size() - schema_.arguments().size() + *index] : c10::IValue();
  }

  // Undefined for None.
  at::Tensor Tensor(std::string_view name) const {
    const c10::IValue value = (*this)[name];
    if (value.isIntList()) return at::tensor(value.toIntVector());
    return value.isTensor() ? value.toTensor() : at::Tensor();
  }

  bool IsTrue(std::string_view name) const { return (*this)[name] == c10::IValue(true); }

 private:
  const c10::FunctionSchema& schema_;
  const torch::jit::Stack& stack_;
};

template <typename... Words>
void Require(bool holds, const Words&... words) {
  if (!holds) throw std::invalid_argument(absl::StrCat(words...));
}

bool Any(const at::Tensor& truths) { return truths.any().item<bool>(); }

std::vector<int64_t> IntegersOf(const at::Tensor& tensor) {
  const at::Tensor dense = tensor.to(at::kCPU, at::kLong).contiguous();
  const std::span values(dense.const_data_ptr<int64_t>(), dense.numel());
  return {values.begin(), values.end()};
}

void RequireWithin(std::string_view what, const std::vector<int64_t>& values, int64_t most) {
  const auto wrong = std::ranges::find_if(values, [&](int64_t n) { return n < 0 || n > most; });
  if (wrong != values.end()) Require(false, what, " hold ", *wrong, "; expected 0 to ", most);
}

// Along the last dimension.
void RequireOffsets(std::string_view what, const at::Tensor& offsets, int64_t most) {
  const std::vector<int64_t> values = IntegersOf(offsets);
  RequireWithin(what, values, most);
  for (size_t i = 1; i < values.size(); ++i) {
    if (values[i] < values[i - 1] && i % offsets.size(-1) != 0)
      Require(false, what, " go down, from ", values[i - 1], " to ", values[i]);
  }
}

// Along the last dimension.
void RequireLengths(std::string_view what, const at::Tensor& lengths, int64_t total) {
  RequireWithin(what, IntegersOf(lengths), total);
  Require(!Any(lengths.sum(-1).gt(total)), what, " add up to more than ", total);
}

// The integer whose negation overflows; nullopt for a type that the CPU widens before dividing.
std::optional<int64_t> LowestOf(const at::Tensor& a, const at::Tensor& b) {
  if (!a.defined() || !b.defined()) return std::nullopt;
  const at::ScalarType type = at::result_type(a, b);
  if (type == at::kInt) return std::numeric_limits<int32_t>::min();
  return type == at::kLong ? std::optional(std::numeric_limits<int64_t>::min()) : std::nullopt;
}

void CheckTruncatingDivision(const Arguments& arguments) {
  const at::Tensor a = arguments.Tensor("self");
  const at::Tensor b = arguments.Tensor("other");
  const std::optional<int64_t> lowest = LowestOf(a, b);
  if (!lowest || arguments["rounding_mode"] != c10::IValue("trunc")) return;
  const at::ScalarType type = at::result_type(a, b);
  const at::Tensor is_minus_one = b.to(type).eq(-1);
  Require(!Any(is_minus_one) || !Any(a.to(type).eq(*lowest).logical_and(is_minus_one)), *lowest,
          " / -1 overflows");
}

void CheckCommonFactors(const Arguments& arguments) {
  const at::Tensor a = arguments.Tensor("self");
  const at::Tensor b = arguments.Tensor("other");
  if (const std::optional<int64_t> lowest = LowestOf(a, b)) {
    const auto overflows = [&](const at::Tensor& each) {
      return Any(each.to(at::result_type(a, b)).eq(*lowest));
    };
    Require(!overflows(a) && !overflows(b), "gcd and lcm overflow on ", *lowest);
  }
}

// The CPU's kernel checks this itself. CUDA's asserts it, after which every call to the GPU fails.
void CheckEmbedding(const Arguments& arguments) {
  const at::Tensor weight = arguments.Tensor("weight");
  if (weight.is_cpu()) return;
  RequireWithin("the embedding's indices", IntegersOf(arguments.Tensor("indices")),
                weight.size(0) - 1);
}

void CheckEmbeddingBag(const Arguments& arguments) {
  if (const at::Tensor offsets = arguments.Tensor("offsets"); offsets.defined())
    CheckBags(arguments.Tensor("indices"), offsets, arguments.IsTrue("include_last_offset"));
}

void CheckSegments(const Arguments& arguments) {
  const at::Tensor data = arguments.Tensor("data");
  const int64_t size = data.size(arguments["axis"].toInt());
  for (const std::string_view name : {"lengths", "offsets"}) {
    const at::Tensor bounds = arguments.Tensor(name);
    if (!bounds.defined()) continue;
    const size_t outer = std::max<int64_t>(bounds.dim() - 1, 0);
    Require(bounds.dim() <= data.dim() &&
                bounds.sizes().slice(0, outer) == data.sizes().slice(0, outer),
            "the segments' ", name, " do not match the data's shape");
    (name == "lengths" ? RequireLengths : RequireOffsets)(absl::StrCat("the segments' ", name),
                                                          bounds, size);
  }
}

void CheckRangeLength(const Arguments& arguments) {
  const c10::IValue start = arguments["start"];
  const c10::IValue end = arguments["end"];
  if (!start.isInt() || !end.isInt()) return;
  int64_t length = 0;
  Require(!__builtin_sub_overflow(end.toInt(), start.toInt(), &length) &&
              length != std::numeric_limits<int64_t>::min(),
          "the range from ", start.toInt(), " to ", end.toInt(), " is too long");
}

void CheckWindow(const Arguments& arguments) {
  for (const char* name : {"kernel_size", "stride", "padding", "dilation"})
    RequireWithin("the window's sizes", arguments[name].toIntVector(), INT32_MAX);
}

void CheckPackedSequence(const Arguments& arguments) {
  const at::Tensor sizes = arguments.Tensor("batch_sizes");
  RequireLengths("a packed sequence's batch sizes", sizes, arguments.Tensor("data").size(0));
}

// Targets beyond a row's length are padding, and may hold any value.
void CheckCtcTargets(const Arguments& arguments) {
  const at::Tensor targets = arguments.Tensor("targets").cpu();
  const at::Tensor lengths = arguments.Tensor("target_lengths").cpu();
  const at::Tensor ends = targets.dim() == 1 ? lengths.sum() : lengths.unsqueeze(-1);
  RequireWithin("the CTC targets",
                IntegersOf(targets.masked_select(at::arange(targets.size(-1)).lt(ends))),
                arguments.Tensor("log_probs").size(-1) - 1);
}

void CheckRowIndices(const Arguments& arguments) {
  RequireOffsets("the row indices", arguments.Tensor("self").flatten(),
                 arguments["size"].toInt() - 1);
}

void CheckRowOffsets(const Arguments& arguments) {
  RequireOffsets("the rows' offsets", arguments.Tensor("crow_indices"),
                 arguments.Tensor("col_indices").size(-1));
}

void CheckGroupedAttention(const Arguments& arguments) {
  if (!arguments.IsTrue("enable_gqa")) return;
  Require(arguments.Tensor("key").size(-3) > 0 && arguments.Tensor("value").size(-3) > 0,
          "attention needs keys and values with at least one head");
}

void CheckFlashAttention(const Arguments& arguments) {
  const at::Tensor query = arguments.Tensor("query");
  const at::Tensor key = arguments.Tensor("key");
  Require(query.dim() == 4 && key.dim() == 4 && arguments.Tensor("value").dim() == 4 &&
              key.sizes().slice(0, 3) == arguments.Tensor("value").sizes().slice(0, 3) &&
              key.size(0) == query.size(0) && key.size(1) > 0,
          "the shapes of attention's queries, keys and values do not match");
}

void CheckChannels(const Arguments& arguments) {
  const int64_t channels = arguments.Tensor("input").size(1);
  for (const char* name : {"weight", "bias", "running_mean", "running_var"}) {
    const at::Tensor tensor = arguments.Tensor(name);
    Require(!tensor.defined() || tensor.numel() == channels, "batch norm's ", name,
            " does not have the input's ", channels, " channels");
  }
}

void CheckWeightNorm(const Arguments& arguments) {
  const at::Tensor v = arguments.Tensor("v");
  Require(v.numel() > 0 && arguments.Tensor("g").numel() == v.size(arguments["dim"].toInt()),
          "weight norm needs one length for each direction");
}

void CheckFiniteMatrix(const Arguments& arguments) {
  Require(!Any(arguments.Tensor("self").isfinite().logical_not()),
          "a matrix with NaN or an infinity has no eigenvalues");
}

// LAPACK counts from 1, and marks a block of two rows by the same negative pivot twice.
void CheckLdlPivots(const Arguments& arguments) {
  const int64_t size = arguments.Tensor("LD").size(-1);
  const std::vector<int64_t> pivots = IntegersOf(arguments.Tensor("pivots"));
  for (size_t i = 0; i < pivots.size(); ++i) {
    const int64_t pivot = pivots[i];
    if (pivot < 0) ++i;
    const bool is_valid = pivot != 0 && pivot >= -size && pivot <= size &&
                          (pivot > 0 || (i % size != 0 && i < pivots.size() && pivots[i] == pivot));
    Require(is_valid, "the pivots are not those of ldl_factor");
  }
}

struct Rule {
  std::vector<std::string_view> operators;  // every overload that has `argument`
  std::string_view argument;
  void (*check)(const Arguments&);
};

// Found by running PyTorch's own samples for each operator with extreme values and sizes.
std::vector<Rule> Rules() {
  return {
      {{"aten::div", "aten::div_"}, "rounding_mode", CheckTruncatingDivision},
      {{"aten::gcd", "aten::gcd_", "aten::lcm", "aten::lcm_"}, "other", CheckCommonFactors},
      {{"aten::embedding"}, "indices", CheckEmbedding},
      {{"aten::_embedding_bag", "aten::_embedding_bag_forward_only",
        "quantized::embedding_bag_byte", "quantized::embedding_bag_4bit",
        "quantized::embedding_bag_byte_rowwise_offsets",
        "quantized::embedding_bag_4bit_rowwise_offsets",
        "quantized::embedding_bag_2bit_rowwise_offsets"},
       "offsets",
       CheckEmbeddingBag},
      {{"aten::segment_reduce"}, "offsets", CheckSegments},
      {{"aten::_pad_packed_sequence"}, "batch_sizes", CheckPackedSequence},
      {{"aten::arange"}, "out", CheckRangeLength},
      {{"aten::max_pool1d", "aten::im2col", "aten::col2im"}, "kernel_size", CheckWindow},
      {{"aten::_ctc_loss"}, "targets", CheckCtcTargets},
      {{"aten::_convert_indices_from_coo_to_csr"}, "size", CheckRowIndices},
      {{"aten::_convert_indices_from_csr_to_coo"}, "crow_indices", CheckRowOffsets},
      {{"aten::scaled_dot_product_attention"}, "enable_gqa", CheckGroupedAttention},
      {{"aten::_scaled_dot_product_flash_attention_for_cpu"}, "key", CheckFlashAttention},
      {{"aten::native_batch_norm", "aten::_native_batch_norm_legit",
        "aten::_batch_norm_with_update"},
       "input",
       CheckChannels},
      {{"aten::_weight_norm_interface"}, "g", CheckWeightNorm},
      {{"aten::linalg_eigvals", "aten::_linalg_eigvals"}, "self", CheckFiniteMatrix},
      {{"aten::linalg_ldl_solve"}, "pivots", CheckLdlPivots},
  };
}

class CheckingKernel final : public c10::OperatorKernel {
 public:
  explicit CheckingKernel(void (*check)(const Arguments&)) : check_(check) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) const {
    if (!keys.has_backend(c10::BackendComponent::MetaBit)) check_(Arguments(op.schema(), *stack));
    op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kCheckKey),
                       stack);
  }

 private:
  void (*check_)(const Arguments&);
};

std::vector<torch::Library> RegisterChecks() {
  at::globalContext().setCheckSparseTensorInvariants(true);
  // By default cuDNN rounds F32 operands to 10 bits, and not in the same way for every batch size.
  at::globalContext().setAllowTF32CuDNN(false);
  const std::vector<Rule> rules = Rules();
  std::vector<torch::Library> libraries;
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    for (const Rule& rule : rules) {
      if (std::ranges::count(rule.operators, name.name) == 0) continue;
      const auto op = c10::Dispatcher::singleton().findSchema(name);
      if (!op || !op->schema().argumentIndexWithName(rule.argument)) continue;
      libraries
          .emplace_back(torch::Library::IMPL, std::string(*name.getNamespace()), kCheckKey,
                        __FILE__, __LINE__)
          .impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunctor(
                                                 std::make_unique<CheckingKernel>(rule.check)));
    }
  }
  return libraries;
}

}  // namespace

void InstallOperatorChecks() { static const absl::NoDestructor libraries(RegisterChecks()); }

void CheckDivision(int64_t dividend, int64_t divisor) {
  Require(divisor != 0, "ZeroDivisionError: integer division or modulo by zero");
  Require(divisor != -1 || dividend != std::numeric_limits<int64_t>::min(), dividend,
          " / -1 overflows");
}

void CheckBags(const at::Tensor& indices, const at::Tensor& offsets, bool has_last_offset) {
  Require(offsets.numel() > (has_last_offset ? 1 : 0) || indices.numel() == 0,
          "the embedding bag has indices, but its offsets make no bag");
  RequireOffsets("the embedding bag's offsets", offsets.flatten(), indices.numel());
}

}  // namespace torchd
