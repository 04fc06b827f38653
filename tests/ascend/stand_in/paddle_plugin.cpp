// A Paddle device named "npu" on the stand-in runtime. As in the vendor's plugin, its streams are
// the runtime's. For most ops Paddle falls back to the CPU, on copies. Such an op waits for the
// current stream alone, and copies within the device wait for nothing.
#include <paddle/phi/backends/context_pool.h>
#include <paddle/phi/backends/device_ext.h>
#include <paddle/phi/common/int_array.h>
#include <paddle/phi/common/scalar.h>
#include <paddle/phi/core/dense_tensor.h>
#include <paddle/phi/core/kernel_factory.h>

#include <atomic>
#include <cstring>
#include <map>

#include "runtime.h"

namespace {

C_Status status(aclError code) { return code ? C_FAILED : C_SUCCESS; }

C_Status copy(C_Device, void* target, const void* source, size_t nbytes) {
  return status(aclrtMemcpy(target, nbytes, source, nbytes, ACL_MEMCPY_DEFAULT));
}

C_Status wait_for(C_Device, C_Stream stream) {
  return status(aclrtSynchronizeStreamWithTimeout(stream, -1));
}

C_Status host_copy(C_Device npu, C_Stream stream, void* target, const void* source, size_t nbytes) {
  wait_for(npu, stream);
  return copy(npu, target, source, nbytes);
}

C_Status queue_copy(C_Device, C_Stream stream, void* target, const void* source, size_t nbytes) {
  return enqueue(stream, [=] { std::memmove(target, source, nbytes); }), C_SUCCESS;
}

using phi::DenseTensor;

const phi::DeviceContext& cpu() { return *phi::DeviceContextPool::Instance().Get(phi::CPUPlace()); }

phi::Backend npu_backend() {
  auto id = phi::CustomRegisteredDeviceMap::Instance().GetOrRegisterGlobalDeviceTypeId("npu");
  return phi::Backend(size_t(phi::Backend::NUM_BACKENDS) + id);
}

// Autograd frees an operand that no gradient needs, but the CPU's kernel asks for its address.
auto with_memory(const auto& argument) { return argument; }
DenseTensor with_memory(DenseTensor tensor) {
  if (tensor.numel() && !tensor.memory_size()) {
    tensor.clear();
    cpu().Alloc(&tensor, tensor.dtype());
  }
  return tensor;
}

// Paddle's own fallback leaves an empty result on the CPU.
void move_result(const phi::DeviceContext&, const auto&) {}
void move_result(const phi::DeviceContext& npu, DenseTensor* result) {
  if (!result) return;
  DenseTensor host = *result;
  void* memory = npu.Alloc(result, host.dtype());
  if (host.numel()) std::memcpy(memory, host.data(), host.numel() * phi::SizeOf(host.dtype()));
}

const phi::Kernel& cpu_kernel(const char* name) {
  auto& kernels = phi::KernelFactory::Instance().kernels()[name];
  return kernels.at({phi::Backend::CPU, phi::DataLayout::ALL_LAYOUT, phi::DataType::FLOAT32});
}

void add_kernel(const char* name, phi::DataType dtype, void* function) {
  phi::Kernel kernel([](phi::KernelContext*) { std::abort(); }, function);
  *kernel.mutable_args_def() = cpu_kernel(name).args_def();
  for (auto& input : kernel.mutable_args_def()->input_defs()) input.SetBackend(npu_backend());
  auto& kernels = phi::KernelFactory::Instance().kernels()[name];
  kernels[{npu_backend(), phi::DataLayout::ALL_LAYOUT, dtype}] = kernel;
}

// Gives the NPU a float32 kernel that calls the CPU's. Each `kId` has its own `on_cpu`.
template <int kId, class... Arguments>
void wrap_kernel(const char* name) {
  using Function = void (*)(const phi::DeviceContext&, Arguments...);
  static Function on_cpu = cpu_kernel(name).GetVariadicKernelFn<Function>();
  Function on_npu = [](const phi::DeviceContext& npu, Arguments... arguments) {
    npu.Wait();
    on_cpu(cpu(), with_memory(arguments)...);
    (move_result(npu, arguments), ...);
  };
  add_kernel(name, phi::DataType::FLOAT32, reinterpret_cast<void*>(on_npu));
}

// The vendor's strided_copy queues one memcpy for each element.
std::atomic<int64_t> single_copies = 0;

// Gives the NPU the CPU's kernels of a copy, in every dtype, for which Paddle has no fallback.
template <bool kCopiesSingly, class... Arguments>
void borrow_copy(const char* name) {
  using Function = void (*)(const phi::DeviceContext&, const DenseTensor&, Arguments...);
  static std::map<phi::DataType, Function> on_cpu;
  Function on_npu = [](const phi::DeviceContext& npu, const DenseTensor& x, Arguments... rest) {
    npu.Wait();
    if constexpr (kCopiesSingly) single_copies += x.numel();
    on_cpu.at(x.dtype())(npu, x, rest...);
  };
  auto& kernels = phi::KernelFactory::Instance().kernels()[name];
  for (auto& [key, original] : phi::KernelKeyMap(kernels)) {
    if (key.backend() != phi::Backend::CPU) continue;
    on_cpu[key.dtype()] = original.template GetVariadicKernelFn<Function>();
    phi::Kernel kernel([](phi::KernelContext*) { std::abort(); }, reinterpret_cast<void*>(on_npu));
    *kernel.mutable_args_def() = original.args_def();
    kernels[{npu_backend(), key.layout(), key.dtype()}] = kernel;
  }
}

// The vendor's plugin has this kernel, which the CPU lacks. This one takes only whole rows.
void gather_halves(const phi::DeviceContext& npu, const DenseTensor& x, const DenseTensor& index,
                   const phi::Scalar&, DenseTensor* out) {
  npu.Wait();
  auto* target = static_cast<char*>(npu.Alloc(out, x.dtype()));
  size_t row = x.numel() / x.dims()[0] * 2;
  for (int64_t i = 0; i < index.numel(); ++i)
    std::memcpy(target + i * row, static_cast<const char*>(x.data()) + index.data<int>()[i] * row,
                row);
}

// Paddle's CPU kernels can reach the stand-in's memory.
void borrow_kernels() {
  using In = const DenseTensor&;
  using Out = DenseTensor*;
  wrap_kernel<0, In, In, Out>("multiply");
  wrap_kernel<1, In, In, Out>("divide");
  wrap_kernel<2, In, In, In, int, Out, Out>("multiply_grad");
  wrap_kernel<3, In, const phi::IntArray&, phi::DataType, bool, Out>("sum");
  add_kernel("gather", phi::DataType::FLOAT16, reinterpret_cast<void*>(gather_halves));
  using Sizes = const std::vector<int64_t>&;
  borrow_copy<false, Out>("contiguous");
  borrow_copy<true, Sizes, Sizes, int64_t, Out>("strided_copy");
  borrow_copy<false, const phi::Scalar&, Out>("fill");  // for the gradient of a slice
}

}  // namespace

extern "C" int64_t StandInSingleCopies() { return single_copies; }

void InitPlugin(CustomRuntimeParams* params) {
  PADDLE_CUSTOM_RUNTIME_CHECK_VERSION(params);
  params->device_type = const_cast<char*>("npu");
  params->sub_device_type = const_cast<char*>("stand-in");
  borrow_kernels();
  C_DeviceInterface& npu = *params->interface;
  npu = {};
  npu.get_device_count = [](size_t* count) { return *count = 1, C_SUCCESS; };
  npu.get_device_list = [](size_t* devices) { return *devices = 0, C_SUCCESS; };
  npu.set_device = [](C_Device device) { return status(aclrtSetDevice(device->id)); };
  npu.get_device = [](C_Device device) { return device->id = 0, C_SUCCESS; };

  npu.create_stream = [](C_Device, C_Stream* stream) {
    return status(aclrtCreateStream(reinterpret_cast<aclrtStream*>(stream)));
  };
  npu.destroy_stream = [](C_Device, C_Stream stream) { return status(aclrtDestroyStream(stream)); };
  npu.create_event = [](C_Device, C_Event* event) {
    return status(aclrtCreateEventWithFlag(reinterpret_cast<aclrtEvent*>(event), 0));
  };
  npu.destroy_event = [](C_Device, C_Event) { return C_SUCCESS; };
  npu.record_event = [](C_Device, C_Stream stream, C_Event event) {
    return status(aclrtRecordEvent(event, stream));
  };
  npu.query_event = [](C_Device, C_Event event) {
    aclrtEventRecordedStatus state;
    aclrtQueryEventStatus(event, &state);
    return status(state != ACL_EVENT_RECORDED_STATUS_COMPLETE);
  };
  npu.synchronize_event = [](C_Device, C_Event event) {
    return status(aclrtSynchronizeEvent(event));
  };
  npu.stream_wait_event = [](C_Device, C_Stream stream, C_Event event) {
    return status(aclrtStreamWaitEvent(stream, event));
  };
  npu.synchronize_device = [](C_Device) { return status(aclrtSynchronizeDevice()); };
  npu.synchronize_stream = wait_for;

  npu.device_memory_allocate = npu.host_memory_allocate = [](C_Device, void** memory, size_t size) {
    return status(aclrtMallocHost(memory, size));
  };
  npu.device_memory_deallocate =
      npu.host_memory_deallocate = [](C_Device, void*, size_t) { return C_SUCCESS; };
  npu.device_memory_stats = [](C_Device, size_t* total, size_t* free) {
    return status(aclrtGetMemInfo(ACL_HBM_MEM, free, total));
  };
  npu.device_min_chunk_size = [](C_Device, size_t* size) { return *size = 512, C_SUCCESS; };
  npu.memory_copy_h2d = npu.memory_copy_d2d = npu.memory_copy_d2h = copy;
  npu.async_memory_copy_h2d = npu.async_memory_copy_d2h = host_copy;
  npu.async_memory_copy_d2d = queue_copy;
}
