#include "core/format/pickle.h"

#include <algorithm>
#include <array>
#include <bit>
#include <stdexcept>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"

namespace torchd {
namespace {

using Type = PickleNode::Type;

// A tensor takes about 30 instructions and 12 nodes.
constexpr size_t kMaxNodes = 4'000'000;
constexpr size_t kMaxInstructions = 32'000'000;
constexpr size_t kMaxLine = 1024;
constexpr size_t kMaxText = size_t{1} << 20U;  // a longer string is opaque

// Named as in Python's pickletools.
enum Opcode : uint8_t {
  kMark = '(',
  kEmptyTuple = ')',
  kStop = '.',
  kPop = '0',
  kPopMark = '1',
  kDup = '2',
  kBinBytes = 'B',
  kShortBinBytes = 'C',
  kBinFloat = 'G',
  kInt = 'I',
  kBinInt = 'J',
  kBinInt1 = 'K',
  kLong = 'L',
  kBinInt2 = 'M',
  kNone = 'N',
  kBinPersId = 'Q',
  kReduce = 'R',
  kBinString = 'T',
  kShortBinString = 'U',
  kBinUnicode = 'X',
  kEmptyList = ']',
  kAppend = 'a',
  kBuild = 'b',
  kGlobal = 'c',
  kDict = 'd',
  kAppends = 'e',
  kBinGet = 'h',
  kLongBinGet = 'j',
  kList = 'l',
  kObj = 'o',
  kBinPut = 'q',
  kLongBinPut = 'r',
  kSetItem = 's',
  kTuple = 't',
  kSetItems = 'u',
  kEmptyDict = '}',
  kProto = 0x80,
  kNewObj,
  kExt1,
  kExt2,
  kExt4,
  kTuple1,
  kTuple2,
  kTuple3,
  kNewTrue,
  kNewFalse,
  kLong1,
  kLong4,
  kShortBinUnicode,
  kBinUnicode8,
  kBinBytes8,
  kEmptySet,
  kAddItems,
  kFrozenSet,
  kNewObjEx,
  kStackGlobal,
  kMemoize,
  kFrame,
  kByteArray8,
};

// Buffered reading. Throws at the source's end.
class Cursor {
 public:
  Cursor(const ByteSource& source, uint64_t offset)
      : source_(source), offset_(offset), buffered_at_(offset) {}

  uint64_t offset() const { return offset_; }

  void Skip(uint64_t count) {
    if (count > source_.size() - offset_) throw std::runtime_error("it is truncated");
    offset_ += count;
  }

  // Valid until the next call.
  std::string_view Take(uint64_t count) {
    const uint64_t start = offset_;
    Skip(count);
    if (offset_ > buffered_at_ + buffer_.size()) {
      buffered_at_ = start;
      buffer_.resize(std::min(std::max<uint64_t>(count, 1U << 16U), source_.size() - start));
      if (const absl::Status read = source_.ReadAt(start, buffer_); !read.ok())
        throw std::runtime_error(std::string(read.message()));
    }
    return std::string_view(buffer_).substr(start - buffered_at_, count);
  }

  uint64_t Unsigned(size_t size) {
    std::array<char, 8> bytes{};
    Take(size).copy(bytes.data(), size);
    return std::bit_cast<uint64_t>(bytes);
  }

  std::string Line() {
    std::string line;
    for (char letter = Take(1)[0]; letter != '\n'; letter = Take(1)[0]) {
      if (line.size() == kMaxLine) throw std::runtime_error("a name is too long");
      line += letter;
    }
    return line;
  }

 private:
  const ByteSource& source_;
  uint64_t offset_;
  uint64_t buffered_at_;
  std::string buffer_;
};

// Pickle's stack machine. Throws for a malformed pickle.
class Machine {
 public:
  Machine(Cursor& input, Pickle& pickle) : input_(input), pickle_(pickle) {}

  const PickleNode* Run() {
    for (size_t count = 0; count < kMaxInstructions; ++count) {
      const auto opcode = static_cast<Opcode>(input_.Unsigned(1));
      if (opcode == kStop) return Pop();
      if (!PushNumber(opcode) && !PushText(opcode) && !Collect(opcode) && !RecordCall(opcode) &&
          !Arrange(opcode)) {
        throw std::runtime_error(
            absl::StrFormat("the opcode 0x%02x is unknown", static_cast<int>(opcode)));
      }
    }
    throw std::runtime_error(absl::StrCat("it has over ", kMaxInstructions, " instructions"));
  }

 private:
  // Each of these five methods handles a group of opcodes, and returns false for any other.
  bool PushNumber(Opcode opcode) {
    switch (opcode) {
      case kNone:
        return Push({});
      case kNewTrue:
      case kNewFalse:
        return Push({Type::kBool, opcode == kNewTrue ? 1 : 0});
      case kBinInt1:
      case kBinInt2:
        return Push(
            {Type::kInt, static_cast<int64_t>(input_.Unsigned(opcode == kBinInt1 ? 1 : 2))});
      case kBinInt:
        return PushSigned(4);
      case kLong1:
      case kLong4:
        return PushSigned(input_.Unsigned(opcode == kLong1 ? 1 : 4));
      case kInt:
      case kLong: {
        const std::string line = input_.Line();
        int64_t number = 0;
        if (!absl::SimpleAtoi(absl::StripSuffix(line, "L"), &number)) return Push({Type::kOpaque});
        return Push({line == "00" || line == "01" ? Type::kBool : Type::kInt, number});
      }
      case kBinFloat:
        return Push(
            {Type::kFloat, 0, std::bit_cast<double>(__builtin_bswap64(input_.Unsigned(8)))});
      default:
        return false;
    }
  }

  bool PushText(Opcode opcode) {
    switch (opcode) {
      case kShortBinUnicode:
      case kShortBinString:
        return PushString(input_.Unsigned(1));
      case kBinUnicode:
      case kBinString:
        return PushString(input_.Unsigned(4));
      case kBinUnicode8:
        return PushString(input_.Unsigned(8));
      case kShortBinBytes:
        return PushOpaque(input_.Unsigned(1));
      case kBinBytes:
        return PushOpaque(input_.Unsigned(4));
      case kBinBytes8:
      case kByteArray8:
        return PushOpaque(input_.Unsigned(8));
      default:
        return false;
    }
  }

  bool Collect(Opcode opcode) {
    switch (opcode) {
      case kEmptyTuple:
      case kEmptyList:
        return Push({Type::kList});
      case kEmptyDict:
        return Push({Type::kDict});
      case kEmptySet:
        return Push({Type::kOpaque});
      case kTuple1:
      case kTuple2:
      case kTuple3:
        return Push({.type = Type::kList, .items = PopLast(opcode - kTuple1 + 1)});
      case kTuple:
      case kList:
        return Push({.type = Type::kList, .items = PopToMark()});
      case kDict:
        return Push({.type = Type::kDict, .items = PopToMark()});
      case kFrozenSet:
        return Push({.type = Type::kOpaque, .items = PopToMark()});
      case kAppend:
        return Extend(PopLast(1), /*are_pairs=*/false);
      case kAppends:
      case kAddItems:
        return Extend(PopToMark(), /*are_pairs=*/false);
      case kSetItem:
        return Extend(PopLast(2), /*are_pairs=*/true);
      case kSetItems:
        return Extend(PopToMark(), /*are_pairs=*/true);
      default:
        return false;
    }
  }

  bool RecordCall(Opcode opcode) {
    switch (opcode) {
      case kGlobal: {
        const std::string module = input_.Line();
        return Push({.type = Type::kGlobal, .text = absl::StrCat(module, ".", input_.Line())});
      }
      case kStackGlobal: {
        const auto parts = PopLast(2);
        return Push({.type = Type::kGlobal,
                     .text = absl::StrCat(parts[0]->text.substr(0, 128), ".",
                                          parts[1]->text.substr(0, 128))});
      }
      case kExt1:
      case kExt2:
      case kExt4:
        return PushOpaque(1U << static_cast<unsigned>(opcode - kExt1));
      case kReduce:
      case kNewObj:
      case kNewObjEx: {
        const auto parts = PopLast(opcode == kNewObjEx ? 3 : 2);
        return Push({.type = Type::kCall, .callee = parts[0], .arguments = parts[1]});
      }
      case kObj:
        PopToMark();
        return Push({Type::kOpaque});
      case kBuild: {
        const PickleNode* state = Pop();
        Top().state = state;
        return true;
      }
      case kBinPersId:
        return Push({.type = Type::kPersistent, .arguments = Pop()});
      default:
        return false;
    }
  }

  bool Arrange(Opcode opcode) {
    if (opcode == kProto || opcode == kFrame) {
      input_.Skip(opcode == kProto ? 1 : 8);
    } else if (opcode == kMark) {
      marks_.push_back(stack_.size());
    } else if (opcode == kPop) {
      Pop();
    } else if (opcode == kPopMark) {
      PopToMark();
    } else if (opcode == kDup) {
      stack_.push_back(&Top());
    } else if (opcode == kBinPut || opcode == kLongBinPut) {
      memo_[input_.Unsigned(opcode == kBinPut ? 1 : 4)] = &Top();
    } else if (opcode == kMemoize) {
      memo_[memo_.size()] = &Top();
    } else if (opcode == kBinGet || opcode == kLongBinGet) {
      const auto found = memo_.find(input_.Unsigned(opcode == kBinGet ? 1 : 4));
      if (found == memo_.end()) throw std::runtime_error("it refers to an object that it lacks");
      stack_.push_back(found->second);
    } else {
      return false;
    }
    if (memo_.size() > kMaxNodes) throw TooMany();
    return true;
  }

  static std::runtime_error TooMany() {
    return std::runtime_error(absl::StrCat("it has over ", kMaxNodes, " objects"));
  }

  bool Push(PickleNode node) {
    if (pickle_.nodes.size() == kMaxNodes) throw TooMany();
    stack_.push_back(&pickle_.nodes.emplace_back(std::move(node)));
    return true;
  }

  bool PushSigned(uint64_t size) {
    if (size > 8) return PushOpaque(size);
    if (size == 0) return Push({Type::kInt});
    const uint64_t unused = 64 - (8 * size);
    return Push({Type::kInt, static_cast<int64_t>(input_.Unsigned(size) << unused) >> unused});
  }

  bool PushString(uint64_t size) {
    if (size > kMaxText) return PushOpaque(size);
    return Push({.type = Type::kString, .text = std::string(input_.Take(size))});
  }

  bool PushOpaque(uint64_t size) {
    input_.Skip(size);
    return Push({Type::kOpaque});
  }

  // Items appended to a call's result, such as a deque, are dropped.
  bool Extend(const std::vector<const PickleNode*>& items, bool are_pairs) {
    PickleNode& target = Top();
    if (are_pairs && items.size() % 2 != 0) throw std::runtime_error("a key has no value");
    if (are_pairs ? target.type == Type::kDict || target.type == Type::kCall
                  : target.type == Type::kList)
      target.items.insert(target.items.end(), items.begin(), items.end());
    return true;
  }

  PickleNode& Top() {
    if (stack_.empty()) throw std::runtime_error("its stack is empty");
    return *stack_.back();
  }

  const PickleNode* Pop() { return PopLast(1)[0]; }

  std::vector<const PickleNode*> PopLast(size_t count) {
    if (count > stack_.size()) throw std::runtime_error("its stack is empty");
    std::vector<const PickleNode*> items(stack_.end() - static_cast<ptrdiff_t>(count),
                                         stack_.end());
    stack_.resize(stack_.size() - count);
    return items;
  }

  std::vector<const PickleNode*> PopToMark() {
    if (marks_.empty()) throw std::runtime_error("a mark is missing");
    const size_t mark = marks_.back();
    marks_.pop_back();
    return PopLast(stack_.size() - mark);
  }

  Cursor& input_;
  Pickle& pickle_;
  std::vector<PickleNode*> stack_;
  std::vector<size_t> marks_;
  absl::flat_hash_map<uint64_t, PickleNode*> memo_;
};

}  // namespace

const PickleNode* PickleNode::Attribute(std::string_view name) const {
  if (state == nullptr) return nullptr;
  // A class with slots has a pair of dicts.
  const bool is_pair = state->type == Type::kList && state->items.size() == 2;
  for (const PickleNode* dict : is_pair ? std::span(state->items) : std::span(&state, 1)) {
    for (size_t i = 0;
         dict->type == Type::kDict && i + 1 < std::min<size_t>(dict->items.size(), 64); i += 2) {
      if (dict->items[i]->text == name) return dict->items[i + 1];
    }
  }
  return nullptr;
}

absl::StatusOr<Pickle> ReadPickle(const ByteSource& source, uint64_t offset) {
  Pickle pickle;
  Cursor input(source, offset);
  try {
    pickle.root = Machine(input, pickle).Run();
  } catch (const std::runtime_error& error) {
    return InvalidArgument("cannot read the pickle at byte ", input.offset(), ": ", error.what());
  }
  pickle.end = input.offset();
  return pickle;
}

}  // namespace torchd
