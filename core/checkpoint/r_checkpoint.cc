#include "core/checkpoint/r_checkpoint.h"

#include <string>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"

#include "core/base/text.h"
#include "core/checkpoint/zip_archive.h"
#include "core/format/decompress.h"
#include "core/format/file_kind.h"
#include "core/format/rds.h"
#include "core/format/torch_save.h"

namespace torchd {
namespace {

class RCheckpointReader {
 public:
  explicit RCheckpointReader(uint64_t file_size) : expansion_(file_size) {}

  absl::StatusOr<Contents> Read(const ByteSource& file) && {
    ABSL_ASSIGN_OR_RETURN(std::string bytes, ReadAll(file));
    ABSL_ASSIGN_OR_RETURN(contents_.outline, ReadSaved(std::move(bytes), "", 0));
    return std::move(contents_);
  }

 private:
  // The bytes of one call of torch_save.
  absl::StatusOr<Outline> ReadSaved(std::string bytes, const std::string& path, size_t depth) {
    if (GuessFileKind(*StringSource(bytes.substr(0, 16))) == FileKind::kCompressed) {
      ABSL_ASSIGN_OR_RETURN(bytes, Decompress(bytes, expansion_));
      if (!bytes.starts_with("X\n"))
        return InvalidArgument("the file is compressed, and R did not write it; unpack it");
    }
    ABSL_ASSIGN_OR_RETURN(const RValue saved, ParseRds(bytes));
    const RValue* const type = saved.Find("type");
    const std::string_view kind = type != nullptr ? type->FirstText() : "";
    const RValue* const values = saved.Find(kind == "module" ? "state_dict" : "values");
    if (values == nullptr || (kind != "module" && kind != "list" && kind != "tensor") ||
        (depth > 0 && kind != "tensor"))
      return InvalidArgument(
          "the file is an RDS file that R's torch_save did not write; saveRDS keeps no tensor's "
          "values");
    if (kind != "tensor")
      return ReadValue(*values, /*in_module=*/kind == "module", path, depth + 1);
    const RValue* const version = saved.Find("version");
    return ReadTensor(*values, /*is_base64=*/version == nullptr || version->number < 2, path);
  }

  absl::StatusOr<Outline> ReadValue(const RValue& value, bool in_module, const std::string& path,
                                    size_t depth) {
    if (value.type == RValue::Type::kRaw &&
        (in_module || value.first_class == "torch_serialized_tensor")) {
      absl::StatusOr<Outline> tensor = ReadSaved(std::string(value.bytes), path, depth);
      return tensor.ok() ? tensor : Annotate(tensor.status(), "tensor " + Quote(path));
    }
    if (value.type != RValue::Type::kList || depth >= kMaxNesting) return Outline();
    Outline::Dict dict;
    for (size_t i = 0; i < value.members.size(); ++i) {
      const std::string key = i < value.names.size() && !value.names[i].empty()
                                  ? Printable(value.names[i].substr(0, 1024))
                                  : absl::StrCat(i);
      ABSL_ASSIGN_OR_RETURN(Outline member,
                            ReadValue(value.members[i], in_module, PathTo(path, key), depth + 1));
      dict.push_back({key, std::move(member)});
    }
    return Outline{std::move(dict)};
  }

  absl::StatusOr<Outline> ReadTensor(const RValue& values, bool is_base64,
                                     const std::string& path) {
    const std::string_view saved =
        values.type == RValue::Type::kRaw ? values.bytes : values.FirstText();
    std::string bytes(is_base64 ? "" : saved);
    if (is_base64 && !absl::Base64Unescape(saved, &bytes))
      return InvalidArgument("its base64 is damaged");
    ABSL_ASSIGN_OR_RETURN(const auto archive, ZipArchive::Open(StringSource(std::move(bytes))));
    ABSL_ASSIGN_OR_RETURN(Contents read, ReadTorchSave([&](const std::string& name) {
                            return archive->Member(name);
                          }));
    if (read.tensors.size() != 1) return InvalidArgument("it is not a dense tensor");
    contents_.tensors.emplace_back(std::move(read.tensors[0])).name = path;
    return Outline{TensorIndex{contents_.tensors.size() - 1}};
  }

  Expansion expansion_;
  Contents contents_;
};

}  // namespace

absl::StatusOr<Contents> ReadOldRCheckpoint(const SharedBytes& file) {
  return RCheckpointReader(file->size()).Read(*file);
}

}  // namespace torchd
