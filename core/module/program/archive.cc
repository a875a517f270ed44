#include "core/module/program/archive.h"

#include <algorithm>
#include <array>
#include <utility>

#include "ATen/EmptyTensor.h"
#include "ATen/ops/empty.h"
#include "absl/strings/str_cat.h"
#include "caffe2/serialize/inline_container.h"
#include "torch/headeronly/version.h"

#include "core/base/json.h"
#include "core/base/text.h"
#include "core/checkpoint/open.h"
#include "core/format/file_kind.h"
#include "core/module/state_layout.h"
#include "core/tensor/cloner.h"
#include "core/tensor/convert.h"

namespace torchd {
namespace {

constexpr int64_t kSchemaMajor = 8;
constexpr uint64_t kMaxProgramJsonSize = uint64_t{128} << 20U;
constexpr uint64_t kMaxExampleSize = uint64_t{256} << 20U;
constexpr size_t kMaxProgramTensors = 50'000;

absl::Status FromAnotherRelease(std::string_view evidence) {
  return InvalidArgument("the program ", evidence,
                         "; export it with a PyTorch from 2.9 up to torchd's own, " TORCH_VERSION);
}

// A later schema may add a field that limits the inputs, as guards_code once did.
absl::Status CheckSchema(const schema::Json& program) {
  constexpr auto kKnown = std::to_array<std::string_view>(
      {"graph_module", "guards_code", "opset_version", "range_constraints", "schema_version",
       "torch_version", "verifiers"});
  const schema::Json& major = program.at("schema_version").at("major");
  if (major != kSchemaMajor) return FromAnotherRelease("has schema version " + Quote(major.dump()));
  if (!program.contains("guards_code")) return FromAnotherRelease("does not record its guards");
  for (const auto& [key, value] : program.items()) {
    if (std::ranges::count(kKnown, key) == 0 && !value.empty())
      return FromAnotherRelease("has the unknown field " + Quote(key));
  }
  return absl::OkStatus();
}

absl::StatusOr<at::Tensor> TensorOn(const c10::Storage& storage, const schema::Json& meta) {
  const Shape sizes = schema::SizesIn(meta.at("sizes"), /*as_in_example=*/false);
  const Shape strides = schema::SizesIn(meta.at("strides"), /*as_in_example=*/false);
  const int64_t offset = schema::IntegerIn(meta.at("storage_offset").at("as_int"));
  const at::Tensor tensor = at::empty({0}, schema::ScalarTypeIn(meta.at("dtype")));
  const auto is_negative = [](int64_t number) { return number < 0; };
  if (offset < 0 || sizes.size() != strides.size() || std::ranges::any_of(sizes, is_negative) ||
      std::ranges::any_of(strides, is_negative) ||
      at::detail::computeStorageNbytes(sizes, strides, tensor.element_size(), offset) >
          storage.nbytes()) {
    return InvalidArgument("it reaches outside its ", storage.nbytes(), " bytes",
                           storage.nbytes() == 0 ? "; was it a meta or fake tensor?" : "");
  }
  return tensor.set_(storage, offset, sizes, strides);
}

}  // namespace

absl::StatusOr<ProgramArchive> ProgramArchive::Open(const ByteSource& file) {
  const FileKind kind = GuessFileKind(file);

  if (kind != FileKind::kTorchExport) {
    return InvalidArgument("the file is ", Describe(kind), ", not an exported program; ",
                           kind == FileKind::kTorchScript
                               ? "its name must end in .pt"
                               : absl::StrCat(kHowToExport, " writes one"));
  }
  ABSL_ASSIGN_OR_RETURN(auto zip, ZipArchive::Open(SharedBytes(SharedBytes(), &file)));
  ProgramArchive archive(file, std::move(zip));
  ABSL_ASSIGN_OR_RETURN(archive.program_, archive.ReadJson("models/model.json"));
  ABSL_RETURN_IF_ERROR(CheckSchema(archive.program_));
  ABSL_ASSIGN_OR_RETURN(const SharedBytes order, archive.zip_->Member("byteorder"));
  if (order->size() == 3) return InvalidArgument("the program was saved on a big-endian machine");
  return archive;
}

absl::StatusOr<schema::Json> ProgramArchive::ReadJson(const std::string& name) const {
  ABSL_ASSIGN_OR_RETURN(const SharedBytes member, zip_->Member(name));
  if (member->size() > kMaxProgramJsonSize)
    return InvalidArgument(name, " is larger than the limit of ", HumanBytes(kMaxProgramJsonSize));
  ABSL_ASSIGN_OR_RETURN(const std::string text, ReadAll(*member));
  absl::StatusOr<schema::Json> json = ParseJson(text);
  ABSL_RETURN_IF_ERROR(Annotate(json.status(), name));
  return json;
}

absl::StatusOr<StateDict> ProgramArchive::ReadFolder(const std::string& folder,
                                                     Storages& storages) const {
  const std::string path = absl::StrCat("data/", folder, "/");
  ABSL_ASSIGN_OR_RETURN(const schema::Json listing,
                        ReadJson(absl::StrCat(path, "model_", folder, "_config.json")));
  if (listing.at("config").size() > kMaxProgramTensors)
    return InvalidArgument("the program has over ", kMaxProgramTensors, " ", folder);
  StateDict tensors;
  Expansion expansion(file_->size());
  for (const auto& [name, entry] : listing.at("config").items()) {
    if (entry.at("use_pickle").get<bool>())
      schema::Refuse(absl::StrCat("a tensor subclass or another Python object in ", Quote(name)));
    const schema::Json& meta = entry.at("tensor_meta");
    const std::string member = path + schema::TextIn(entry.at("path_name"));
    c10::Storage& storage = storages[member];
    if (!storage) {
      ABSL_ASSIGN_OR_RETURN(const SharedBytes bytes, zip_->Member(member));
      const DType dtype = schema::DTypeIn(meta.at("dtype"));
      const auto count = static_cast<int64_t>(bytes->size() * 8 / BitWidth(dtype));
      ABSL_ASSIGN_OR_RETURN(const at::Tensor values, ReadElements(dtype, *bytes, 0, count));
      storage = values.storage();
    }
    const absl::StatusOr<at::Tensor> tensor = TensorOn(storage, meta);
    ABSL_RETURN_IF_ERROR(Annotate(tensor.status(), "tensor " + Quote(name)));
    ABSL_ASSIGN_OR_RETURN(const uint64_t size, ByteSize(TypeOf(*tensor)->dtype, tensor->sizes()));
    ABSL_RETURN_IF_ERROR(expansion.Add(size));
    tensors[name] = *tensor;
  }
  return tensors;
}

absl::StatusOr<StateDict> ProgramArchive::ReadTensors(c10::Device device) const {
  Storages storages;
  ABSL_ASSIGN_OR_RETURN(StateDict tensors, ReadFolder("weights", storages));
  ABSL_ASSIGN_OR_RETURN(StateDict constants, ReadFolder("constants", storages));
  tensors.merge(constants);
  if (device.is_cpu()) return tensors;
  TensorCloner to_device(device);
  for (auto& [name, tensor] : tensors) tensor = to_device.Clone(tensor);
  return tensors;
}

Contents ProgramArchive::ReadExample() const {
  const NamedBytes file{"", zip_->Member("data/sample_inputs/model.pt").value_or(nullptr)};
  if (file.bytes == nullptr) return {};
  Contents example = OpenCheckpoint({&file, 1}).value_or(Contents());
  uint64_t size = 0;
  for (const StoredTensor& tensor : example.tensors) size += tensor.data->size();
  return size <= kMaxExampleSize ? example : Contents();
}

absl::StatusOr<std::string> ProgramArchive::WithWeights(const StateDict& weights) const {
  Storages storages;
  ABSL_ASSIGN_OR_RETURN(const StateDict own, ReadFolder("weights", storages));
  for (const auto& [name, tensor] : weights) CopyInto(own.at(name), tensor);
  std::string written;
  caffe2::serialize::PyTorchStreamWriter writer([&](const void* bytes, size_t size) {
    bytes != nullptr ? written.append(static_cast<const char*>(bytes), size)
                     : written.append(size, '\0');
    return size;
  });
  for (const std::string& name : zip_->MemberNames()) {
    if (name == "byteorder" || name.starts_with(".data/")) continue;  // the writer adds these
    if (const auto storage = storages.find(name); storage != storages.end()) {
      writer.writeRecord(name, storage->second.data(), storage->second.nbytes());
      continue;
    }
    ABSL_ASSIGN_OR_RETURN(const SharedBytes member, zip_->Member(name));
    ABSL_ASSIGN_OR_RETURN(const std::string bytes, ReadAll(*member));
    writer.writeRecord(name, bytes.data(), bytes.size());
  }
  writer.writeEndOfFile();
  return written;
}

}  // namespace torchd
