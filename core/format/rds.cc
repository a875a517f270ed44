#include "core/format/rds.h"

#include <algorithm>
#include <bit>
#include <stdexcept>
#include <utility>

#include "absl/strings/str_cat.h"

namespace torchd {
namespace {

constexpr int kMaxRNesting = 1000;
constexpr size_t kMaxRValues = 5'000'000;

// R's numbers for its types, and for the marks that its files have in place of one.
// clang-format off
enum RCode : uint8_t {
  kRSymbol = 1, kRPairs = 2, kRClosure = 3, kREnvironment = 4, kRPromise = 5, kRCall = 6,
  kRSpecial = 7, kRBuiltIn = 8, kRString = 9, kRLogical = 10, kRInteger = 13, kRReal = 14,
  kRComplex = 15, kRStrings = 16, kRDots = 17, kRList = 19, kRExpressions = 20, kRByteCode = 21,
  kRPointer = 22, kRWeak = 23, kRRaw = 24, kRObjectOfS4 = 25, kRAlternative = 238,
  kRPairsWithAttributes = 239, kRCallWithAttributes = 240, kRBaseEnvironment = 241,
  kREmptyEnvironment = 242, kRRepeated = 243, kRRepeatable = 244, kRPersistent = 247,
  kRPackage = 248, kRNamespace = 249, kRFirstSingleton = 250, kRReference = 255,
};
// clang-format on

constexpr uint32_t kRHasAttributes = 1U << 9U;
constexpr uint32_t kRHasTag = 1U << 10U;

// Throws at anything that is malformed.
class RdsReader {
 public:
  explicit RdsReader(std::string_view bytes) : rest_(bytes) {}

  RValue Read() {
    if (Take(2) != "X\n") throw std::invalid_argument("it is not in R's binary format");
    const uint32_t version = Word();
    if (version != 2 && version != 3)
      throw std::invalid_argument(absl::StrCat("its format is version ", version));
    Take(8);                         // the releases of R that wrote it and that can read it
    if (version == 3) Take(Word());  // its encoding
    return Item(0);
  }

 private:
  std::string_view Take(uint64_t count, uint64_t width = 1) {
    if (count > rest_.size() / width) throw std::invalid_argument("it is truncated");
    const std::string_view taken = rest_.substr(0, count * width);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  static uint64_t BigEndian(std::string_view bytes) {
    uint64_t value = 0;
    for (const char byte : bytes) value = (value << 8U) | static_cast<uint8_t>(byte);
    return value;
  }

  uint32_t Word() { return BigEndian(Take(4)); }

  uint64_t Length() {
    const uint32_t length = Word();
    return length == UINT32_MAX ? BigEndian(Take(8)) : length;
  }

  void Enter(int depth) {
    if (depth > kMaxRNesting || ++values_ > kMaxRValues)
      throw std::invalid_argument("it has too many values, or is nested too deeply");
  }

  void Skip(uint64_t items, int depth) {
    for (; items > 0; --items) Item(depth);
  }

  static bool IsPairs(uint32_t flags) {
    const uint8_t code = flags;
    return code == kRPairs || code == kRClosure || code == kRPromise || code == kRCall ||
           code == kRDots;
  }

  RValue Item(int depth) { return Item(Word(), depth + 1); }

  RValue Item(uint32_t flags, int depth) {
    Enter(depth);
    if (IsPairs(flags)) return Pairs(flags, depth);
    const uint8_t code = flags;
    if (code == kRReference)
      return {RValue::Type::kText, references_.at((flags >> 8U != 0 ? flags >> 8U : Word()) - 1)};
    if (code >= kRFirstSingleton || code == kRBaseEnvironment || code == kREmptyEnvironment)
      return {};
    RValue value = Body(code, depth);
    if ((flags & kRHasAttributes) == 0 && code != kRAlternative) return value;
    const RValue attributes = Item(depth);
    if (const RValue* names = attributes.Find("names")) {
      for (const RValue& name : names->members) value.names.push_back(name.bytes);
    }
    if (const RValue* classes = attributes.Find("class")) value.first_class = classes->FirstText();
    return value;
  }

  RValue Pairs(uint32_t flags, int depth) {
    RValue pairs;
    for (; IsPairs(flags); flags = Word()) {
      if ((flags & kRHasAttributes) != 0) Item(depth);
      pairs.names.push_back((flags & kRHasTag) != 0 ? Item(depth).bytes : "");
      pairs.members.push_back(Item(depth));
    }
    Item(flags, depth + 1);
    return pairs;
  }

  // What comes between an item's flags and its attributes.
  RValue Body(uint8_t code, int depth) {
    switch (code) {
      case kRSymbol: {
        const std::string_view name = Item(depth).bytes;
        return {RValue::Type::kText, references_.emplace_back(name)};
      }
      case kRString:
      case kRSpecial:
      case kRBuiltIn: {
        const uint32_t length = Word();
        return {RValue::Type::kText, Take(length == UINT32_MAX ? 0 : length)};
      }
      case kRRaw:
        return {RValue::Type::kRaw, Take(Length())};
      case kRLogical:
      case kRInteger:
        return {.number = static_cast<int32_t>(BigEndian(Take(Length(), 4).substr(0, 4)))};
      case kRReal:
      case kRComplex:
        return {.number = std::bit_cast<double>(
                    BigEndian(Take(Length(), code == kRReal ? 8 : 16).substr(0, 8)))};
      case kRStrings:
      case kRList:
      case kRExpressions: {
        RValue list{code == kRStrings ? RValue::Type::kText : RValue::Type::kList};
        for (uint64_t count = Length(); count > 0; --count) list.members.push_back(Item(depth));
        return list;
      }
      case kRAlternative: {
        // Its class, and then its state. A wrapper's state starts with the vector that it wraps.
        const bool wraps = Item(depth).FirstText().starts_with("wrap_");
        RValue state = Item(depth);
        return wraps && !state.members.empty() ? std::move(state.members[0]) : RValue();
      }
      default:
        SkipBody(code, depth);
        return {};
    }
  }

  void SkipBody(uint8_t code, int depth) {
    if (code == kRByteCode) {
      Word();
      SkipByteCode(depth);
    } else if (code == kRPersistent || code == kRPackage || code == kRNamespace) {
      Word();
      Skip(Word(), depth);
      references_.emplace_back();
    } else if (code == kREnvironment || code == kRPointer || code == kRWeak) {
      if (code == kREnvironment) Word();
      references_.emplace_back();
      Skip(code == kREnvironment ? 4 : code == kRPointer ? 2 : 0, depth);
    } else if (code != kRObjectOfS4) {
      throw std::invalid_argument(absl::StrCat("it has a value of the unknown type ", code));
    }
  }

  // Its instructions, and then its constants, each after a word for its type.
  void SkipByteCode(int depth) {
    Item(depth);
    for (uint32_t count = Word(); count > 0; --count) {
      const uint32_t type = Word();
      type == kRByteCode ? SkipByteCode(depth + 1) : SkipConstant(type, depth + 1);
    }
  }

  // Byte code has its own way to write calls, in which they can share their parts.
  void SkipConstant(uint32_t type, int depth) {
    for (;; type = Word()) {
      Enter(depth);
      if (type == kRRepeated || type == kRRepeatable) Word();
      if (type == kRRepeated) return;
      if (type == kRRepeatable) type = Word();
      const bool has_attributes = type == kRPairsWithAttributes || type == kRCallWithAttributes;
      if (!has_attributes && type != kRPairs && type != kRCall) return Skip(1, depth);
      Skip(has_attributes ? 2 : 1, depth);
      SkipConstant(Word(), depth + 1);
    }
  }

  std::string_view rest_;
  std::vector<std::string_view> references_;  // a symbol's name; empty for anything else
  size_t values_ = 0;
};

}  // namespace

const RValue* RValue::Find(std::string_view name) const {
  const size_t index = std::ranges::find(names, name) - names.begin();
  return index < std::min(names.size(), members.size()) ? &members[index] : nullptr;
}

std::string_view RValue::FirstText() const {
  return !members.empty() && members[0].type == Type::kText ? members[0].bytes : "";
}

absl::StatusOr<RValue> ParseRds(std::string_view bytes) {
  try {
    return RdsReader(bytes).Read();
  } catch (const std::invalid_argument& error) {
    return InvalidArgument("the RDS file cannot be read: ", error.what());
  } catch (const std::out_of_range&) {
    return InvalidArgument("the RDS file cannot be read: it refers to a value that it lacks");
  }
}

}  // namespace torchd
