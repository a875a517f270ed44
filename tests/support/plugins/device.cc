// An accelerator with two devices, "privateuseone:0" and ":1". It computes on the CPU, but its
// pointers are not addresses, so code that takes its memory for the CPU's crashes.
#include <cstdint>
#include <cstdlib>
#include <cstring>

#include "ATen/EmptyTensor.h"
#include "ATen/native/CPUFallback.h"
#include "ATen/ops/_reshape_alias_native.h"
#include "ATen/ops/as_strided_native.h"
#include "ATen/ops/convolution.h"
#include "ATen/ops/from_blob.h"
#include "ATen/ops/unfold_native.h"
#include "ATen/ops/view_native.h"
#include "c10/core/DeviceGuard.h"
#include "c10/core/impl/DeviceGuardImplInterface.h"
#include "c10/util/strides.h"
#include "torch/library.h"

namespace {

constexpr c10::DeviceType kType = c10::DeviceType::PrivateUse1;
thread_local c10::DeviceIndex current = 0;

// Turns an address into a device pointer, and back.
void* Flip(const void* pointer) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(pointer) ^ (uintptr_t{1} << 62U));
}

void Free(void* pointer) { std::free(Flip(pointer)); }

struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    void* pointer = Flip(std::malloc(size));
    return {pointer, pointer, Free, {kType, current}};
  }
  void copy_data(void* to, const void* from, size_t count) const override {
    std::memcpy(Flip(to), Flip(from), count);
  }
};
Allocator allocator;
REGISTER_ALLOCATOR(kType, &allocator)

struct Guard final : c10::impl::NoOpDeviceGuardImpl<kType> {
  c10::Device exchangeDevice(c10::Device device) const override {
    return {kType, std::exchange(current, device.index())};
  }
  c10::Device getDevice() const override { return {kType, current}; }
  void setDevice(c10::Device device) const override { current = device.index(); }
  void uncheckedSetDevice(c10::Device device) const noexcept override { current = device.index(); }
  c10::DeviceIndex deviceCount() const noexcept override { return 2; }
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

at::Tensor EmptyStrided(at::IntArrayRef sizes, at::IntArrayRef strides,
                        std::optional<at::ScalarType> dtype, std::optional<at::Layout> /*layout*/,
                        std::optional<at::Device> device, std::optional<bool> /*pinned*/) {
  const c10::OptionalDeviceGuard on_device(device);
  return at::detail::empty_strided_generic(sizes, strides, &allocator,
                                           c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
                                           dtype.value_or(at::kFloat));
}

at::Tensor Empty(at::IntArrayRef sizes, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout> layout, std::optional<at::Device> device,
                 std::optional<bool> pinned, std::optional<at::MemoryFormat> /*format*/) {
  return EmptyStrided(sizes, c10::contiguous_strides(sizes), dtype, layout, device, pinned);
}

at::Tensor OnHost(const at::Tensor& tensor, const void* data) {
  if (tensor.is_cpu()) return tensor;
  return at::from_blob(Flip(data), tensor.sizes(), tensor.strides(), tensor.dtype());
}

at::Tensor Copy(const at::Tensor& from, const at::Tensor& to, bool /*non_blocking*/) {
  if (to.numel() > 0) OnHost(to, to.mutable_data_ptr()).copy_(OnHost(from, from.const_data_ptr()));
  return to;
}

at::Tensor CopyAndResize(const at::Tensor& from, const at::Tensor& to) {
  if (to.sizes() != from.sizes())
    to.unsafeGetTensorImpl()->shallow_copy_from(to.new_empty(from.sizes()).getIntrusivePtr());
  return Copy(from, to, false);
}

void OnCpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  std::optional<at::Device> device;
  for (const c10::IValue& operand : torch::jit::last(*stack, op.schema().arguments().size())) {
    if (!operand.isTensor() || !operand.toTensor().defined() || operand.toTensor().dim() == 0)
      continue;
    if (!device) device = operand.toTensor().device();
    TORCH_CHECK(device == operand.toTensor().device(), "the operands are on different devices");
  }
  at::native::cpu_fallback(op, stack);
}

// LibTorch has a default for this operator, which throws, so the fallback would not be reached.
at::Tensor Convolve(const at::Tensor& input, const at::Tensor& weight,
                    const std::optional<at::Tensor>& bias, at::IntArrayRef stride,
                    at::IntArrayRef padding, at::IntArrayRef dilation, bool transposed,
                    at::IntArrayRef output_padding, int64_t groups) {
  TORCH_CHECK(input.device() == weight.device(), "the operands are on different devices");
  return at::convolution(input.cpu(), weight.cpu(), bias && bias->defined() ? bias->cpu() : bias,
                         stride, padding, dilation, transposed, output_padding, groups)
      .to(input.device());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("convolution_overrideable", Convolve);
  library.impl("empty.memory_format", Empty);
  library.impl("empty_strided", EmptyStrided);
  library.impl("_copy_from", Copy);
  library.impl("_copy_from_and_resize", CopyAndResize);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("unfold", at::native::unfold);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&OnCpu>());
}

}  // namespace
