// A second torch device, "other", whose memory is the host's. Like a GPU, it refuses to mix its tensors with the
// CPU's. Each operator copies its arguments to the CPU, runs there, and copies the results back.
#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

namespace {

constexpr auto kOther = c10::DeviceType::PrivateUse1;
constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);
const c10::Device kDevice(kOther, 0);

struct HostAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    void* memory = c10::alloc_cpu(size);
    return {memory, memory, c10::free_cpu, kDevice};
  }
  void copy_data(void* target, const void* source, size_t size) const override {
    std::memcpy(target, source, size);
  }
};
HostAllocator allocator;

// Everything has finished by the time that an operator returns, so streams and events have nothing to do.
struct Synchronous : c10::impl::NoOpDeviceGuardImpl<kOther> {
  c10::Stream only() const { return c10::Stream(c10::Stream::DEFAULT, kDevice); }
  c10::Device getDevice() const override { return kDevice; }
  c10::Device exchangeDevice(c10::Device) const override { return kDevice; }
  c10::Stream getStream(c10::Device) const noexcept override { return only(); }
  c10::Stream getNewStream(c10::Device, int) const override { return only(); }
  c10::Stream getDefaultStream(c10::Device) const override { return only(); }
  c10::Stream exchangeStream(c10::Stream) const noexcept override { return only(); }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Synchronous);

struct Pinning : at::PrivateUse1HooksInterface {
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
};

at::Tensor allocate_strided(c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<at::ScalarType> type,
                            std::optional<at::Layout>, std::optional<at::Device>, std::optional<bool>) {
  return at::detail::empty_strided_generic(size, stride, &allocator, kKeys, c10::dtype_or_default(type));
}

at::Tensor allocate(c10::IntArrayRef size, std::optional<at::ScalarType> type, std::optional<at::Layout>,
                    std::optional<at::Device>, std::optional<bool>, std::optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(size, &allocator, kKeys, c10::dtype_or_default(type), format);
}

at::Tensor seen_from_host(const at::Tensor& x) {
  return x.is_cpu() ? x : at::from_blob(x.data_ptr(), x.sizes(), x.strides(), x.options().device(at::kCPU));
}

at::Tensor copy_into(const at::Tensor& source, const at::Tensor& target, bool) {
  seen_from_host(target).copy_(seen_from_host(source));
  return target;
}

at::Tensor resize_and_copy(const at::Tensor& source, const at::Tensor& target) {
  if (target.sizes() != source.sizes()) target.resize_(source.sizes());
  return copy_into(source, target, false);
}

// The one rule. As on a GPU, a CPU's scalars may take part, and so may its indices, which come in an optional list.
void refuse_host_tensors(const c10::OperatorHandle& op, const c10::IValue& argument) {
  if (argument.isTensorList()) {
    for (const at::Tensor& each : argument.toTensorVector()) refuse_host_tensors(op, each);
  } else if (argument.isTensor() && argument.toTensor().defined()) {
    const at::Tensor& x = argument.toTensor();
    TORCH_CHECK(!x.is_cpu() || x.dim() == 0, op.schema().name(), " got tensors on two devices, other and cpu");
  }
}

void by_way_of_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  for (const auto& each : torch::jit::last(stack, op.schema().arguments().size())) refuse_host_tensors(op, each);
  at::native::cpu_fallback(op, stack);
}

// A view shares its base's memory, so it cannot go by way of a copy. The CPU's code for it reads no values.
void as_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  c10::SetAllocator(kOther, &allocator);
  at::RegisterPrivateUse1HooksInterface(new Pinning);
  library.impl("empty.memory_format", allocate);
  library.impl("empty_strided", allocate_strided);
  library.impl("_copy_from", copy_into);
  library.impl("_copy_from_and_resize", resize_and_copy);
  for (const char* view : {"view", "as_strided", "unfold", "_reshape_alias", "resize_"}) {
    library.impl(view, torch::CppFunction::makeFromBoxedFunction<as_on_host>());
  }
  for (const char* whole : {"convolution", "convolution_backward"}) {
    library.impl(whole, torch::CppFunction::makeFromBoxedFunction<by_way_of_host>());
  }
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<by_way_of_host>());
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFallthrough());
}
