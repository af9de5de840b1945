#include "kernels.h"

#include <ATen/core/op_registration/adaption.h>
#include <c10/core/DeviceGuard.h>

#include <unordered_set>

#include "allocator.h"
#include "generator.h"
#include "host_limit.h"
#include "tensors.h"
#include "waits.h"
#include "workspaces.h"

namespace emulator {
namespace {

using at::Tensor;
using c10::IValue;

constexpr int kRealisticGigahertz = 2;

// On a real card these wait for the stream, since the host needs a value or the size of a result.
const auto& kWaitingOperators =
    *new std::unordered_set<std::string>{"aten::_local_scalar_dense",
                                         "aten::_unique",
                                         "aten::_unique2",
                                         "aten::bincount",
                                         "aten::equal",
                                         "aten::masked_select",
                                         "aten::nonzero",
                                         "aten::repeat_interleave",
                                         "aten::unique_consecutive",
                                         "aten::unique_dim",
                                         "aten::unique_dim_consecutive"};

// Histories outlive custom operators. Call it under the StateLock.
const char* lasting_copy(const std::string& name) {
  static auto& names = *new std::unordered_set<std::string>;
  return names.insert(name).first->c_str();
}

void begin_kernel(int device) {
  use_device(device);
  Fault* faults = card_of(device).kernel_faults;
  if (faults[kIllegalAddress].fires()) {
    poison(device);
    use_device(device);
  }
  check(faults[kConfiguration].fires() ? kInvalidConfiguration : kSuccess);
  TORCH_CHECK(!faults[kCublas].fires(),
              error_text("cublas",
                         "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling "
                         "`cublasCreate(handle)`"));
  TORCH_CHECK(
      !faults[kCudnn].fires(),
      error_text("cudnn", "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"));
  TORCH_CHECK_NOT_IMPLEMENTED(
      !faults[kNotImplemented].fires(),
      error_text("not_implemented", "\"addmm_cuda\" not implemented for 'Long'"));
}

template <typename Function>
IValue map_tensors(const IValue& value, const Function& function) {
  if (value.isTensor() && value.toTensor().defined()) {
    return function(value.toTensor());
  }
  if (value.isTensorList() || value.isOptionalTensorList()) {
    c10::impl::GenericList mapped(value.toList().elementType());
    for (const IValue& item : value.toListRef()) {
      mapped.push_back(map_tensors(item, function));
    }
    return mapped;
  }
  return value;
}

bool takes_generator(const c10::Argument& argument) {
  const auto* optional = argument.type()->castRaw<c10::OptionalType>();
  return optional && optional->getElementType()->kind() == c10::TypeKind::GeneratorType;
}

// One call of an operator.
class Launch {
 public:
  Launch(const c10::OperatorHandle& op, torch::jit::Stack& stack)
      : op_(op),
        schema_(op.schema()),
        stack_(stack),
        base_(stack.size() - schema_.arguments().size()) {}

  void run() {
    bool waits = waits_for_stream();
    move_arguments_to_host();
    c10::DeviceGuard guard(device_.value_or(c10::Device(c10::kCUDA)));
    Stream& stream = current_stream(current_device());
    begin_kernel(stream.device);
    if (needs_cublas(schema_.name())) {
      use_cublas();
    }
    swap_generators();
    Nanoseconds on_bus = use_host_memory(card_of(stream.device));
    const char* name;
    {
      StateLock lock;
      name = lasting_copy(schema_.name());
      Step step = stream.next_step();
      for (const Operand& operand : operands_) {
        access_tensor(operand.device, step, operand.written, name);
      }
    }
    Span ran = run_cpu_kernel(stream);
    move_results_to_device();
    {
      StateLock lock;
      Step step = stream.next_step();
      for (const Tensor& result : new_results_) {
        access_tensor(result, step, true, name);
      }
      Card& card = card_of(stream.device);
      Nanoseconds duration = card.kernel_latency + ran.end - ran.start + on_bus;
      card.count_kernel(stream.occupy(ran.start, duration));
    }
    if (waits) {
      synchronize(mark_stream(stream));
    }
  }

 private:
  struct Operand {
    Tensor device, host;
    bool written;
  };
  struct StoragePair {
    c10::Storage device, host;
  };

  bool waits_for_stream() const {
    if (schema_.name() != "aten::_index_put_impl_") {
      return kWaitingOperators.contains(schema_.name());
    }
    // `x[mask] = y` finds the mask's indices with nonzero, but `x[mask] = 0` is a plain fill.
    auto indices = stack_[base_ + 1].toListRef();
    bool has_mask = std::any_of(indices.begin(), indices.end(), [](const IValue& index) {
      return index.isTensor() && index.toTensor().defined() && index.toTensor().is_cuda() &&
             index.toTensor().scalar_type() == c10::kBool;
    });
    return has_mask && stack_[base_ + 2].toTensor().is_cuda();
  }

  void move_arguments_to_host() {
    for (size_t i = 0; i < schema_.arguments().size(); i++) {
      const c10::Argument& argument = schema_.arguments()[i];
      IValue& value = stack_[base_ + i];
      if (value.isDevice() && value.toDevice().is_cuda()) {
        device_ = value.toDevice();
        value = c10::Device(c10::kCPU);
      } else {
        value = map_tensors(value, [&](const Tensor& tensor) { return to_host(tensor, argument); });
      }
    }
    if (stray_ && device_) {
      std::string method = "wrapper_CUDA_" + schema_.overload_name() + "_" +
                           schema_.name().substr(schema_.name().rfind(':') + 1);
      c10::impl::common_device_check_failure(*device_, stray_->first, method.c_str(),
                                             stray_->second);
    }
  }

  Tensor to_host(const Tensor& tensor, const c10::Argument& argument) {
    bool written = argument.alias_info() && argument.alias_info()->isWrite();
    bool is_index =
        argument.name() == "indices" && schema_.name().find("index") != std::string::npos;
    if (!device_ && tensor.is_cuda()) {
      device_ = tensor.device();
    }
    if (tensor.device() != device_) {
      // CUDA kernels take scalars and indices from the host, and nothing else.
      bool allowed = tensor.is_cpu() && ((tensor.dim() == 0 && !written) || is_index);
      if (!allowed && !stray_) {
        stray_ = {tensor, argument.name().c_str()};
      }
      return host_arguments_.emplace_back(tensor);
    }
    // Kernels look for arguments that are the same tensor or share a storage, so keep both true.
    for (Operand& operand : operands_) {
      if (operand.device.is_same(tensor)) {
        operand.written |= written;
        return operand.host;
      }
    }
    operands_.push_back({tensor, tensor_over(host_storage(tensor.storage()), tensor), written});
    return operands_.back().host;
  }

  c10::Storage host_storage(const c10::Storage& storage) {
    for (const StoragePair& pair : storages_) {
      if (pair.device.is_alias_of(storage)) {
        return pair.host;
      }
    }
    storages_.push_back({storage, host_alias(storage)});
    return storages_.back().host;
  }

  // Operands in pinned host memory cross the bus as the kernel runs. Returns how long that takes.
  Nanoseconds use_host_memory(Card& card) {
    Nanoseconds duration = 0;
    for (const Operand& operand : operands_) {
      if (int64_t size = reach_over_bus(operand.device, operand.written)) {
        card.counters[operand.written ? kD2hBytes : kH2dBytes] += size;
        duration += card.copy_time(size);
      }
    }
    return duration;
  }

  void swap_generators() {
    for (size_t i = 0; i < schema_.arguments().size(); i++) {
      IValue& value = stack_[base_ + i];
      if (value.isGenerator()) {
        value = host_generator(value.toGenerator());
      } else if (value.isNone() && takes_generator(schema_.arguments()[i])) {
        value = host_generator(default_generator(current_device()));
      }
    }
  }

  Span run_cpu_kernel(Stream& stream) {
    // Autograd and autocast have had their turn, on the device tensors.
    c10::impl::ExcludeDispatchKeyGuard plain(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                             c10::autocast_dispatch_keyset);
    // A custom kernel may be Python, and must not wait for the GIL while holding a lock.
    std::unique_lock running(stream.running, std::defer_lock);
    if (schema_.name().starts_with("aten::")) {
      running.lock();
    }
    HostLimit limit(stream.device);
    Nanoseconds start = now();
    try {
      op_.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack_);
    } catch (const c10::Error&) {
      if (!is_realistic() || schema_.name() != "aten::_assert_async") {
        throw;
      }
      // The launch succeeds, and whichever call comes next gets the error.
      poison(stream.device);
      stack_.resize(base_);
    }
    return {start, now()};
  }

  void move_results_to_device() {
    for (StoragePair& pair : storages_) {
      if (pair.host.data() != pair.device.data()) {  // the kernel enlarged an `out` argument
        pair.device.set_data_ptr_noswap(take_bytes(pair.host));
        pair.device.set_nbytes(pair.host.nbytes());
      }
    }
    for (const Operand& operand : operands_) {
      if (operand.written) {
        adopt_geometry(operand);
      }
    }
    for (size_t i = base_; i < stack_.size(); i++) {
      stack_[i] = map_tensors(stack_[i], [&](const Tensor& tensor) { return to_device(tensor); });
    }
  }

  void adopt_geometry(const Operand& operand) {
    const auto& [device, host, written] = operand;
    c10::Storage storage = device_storage(host);
    if (!storage.is_alias_of(device.storage()) || host.sizes() != device.sizes() ||
        host.strides() != device.strides() || host.storage_offset() != device.storage_offset()) {
      c10::TensorImpl* impl = device.unsafeGetTensorImpl();
      impl->set_storage_keep_dtype(std::move(storage));
      impl->set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
      new_results_.push_back(device);
    }
    device._set_conj(host.is_conj());
    device._set_neg(host.is_neg());
  }

  Tensor to_device(const Tensor& result) {
    for (const Operand& operand : operands_) {
      if (operand.host.is_same(result)) {
        return operand.device;
      }
    }
    TORCH_CHECK_NOT_IMPLEMENTED(
        result.layout() == c10::kStrided && !result.is_quantized() && !result.is_nested(),
        schema_.name(), ": emulated CUDA devices hold only dense tensors");
    return new_results_.emplace_back(tensor_over(device_storage(result), result));
  }

  c10::Storage device_storage(const Tensor& result) {
    const c10::Storage& storage = result.storage();
    for (const StoragePair& pair : storages_) {
      if (pair.host.is_alias_of(storage)) {
        return pair.device;
      }
    }
    c10::DataPtr bytes;
    if (result.use_count() == 1 && storage.use_count() == 1 && storage.resizable()) {
      bytes = take_bytes(storage);
    } else {  // someone else may still want the original
      bytes = device_allocator()->clone(storage.data(), storage.nbytes());
    }
    storages_.push_back({{c10::Storage::use_byte_size_t(), storage.nbytes(), std::move(bytes),
                          device_allocator(), true},
                         storage});
    return storages_.back().device;
  }

  static c10::DataPtr take_bytes(const c10::Storage& host) {
    return adopt(host.set_data_ptr({nullptr, c10::Device(c10::kCPU)}), host.nbytes());
  }

  const c10::OperatorHandle& op_;
  const c10::FunctionSchema& schema_;
  torch::jit::Stack& stack_;
  const size_t base_;  // where the arguments, and then the results, start on the stack
  std::optional<c10::Device> device_;
  std::optional<std::pair<Tensor, const char*>> stray_;  // the first argument on another device
  c10::SmallVector<Operand, 4> operands_;
  c10::SmallVector<StoragePair, 4> storages_;
  c10::SmallVector<Tensor, 2> new_results_;
  // Held so that the kernel does not drop them, which can take the GIL, under Stream::running.
  c10::SmallVector<Tensor, 2> host_arguments_;
};

}  // namespace

void run_kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  Launch(op, *stack).run();
}

void sleep_kernel(int64_t cycles) {
  Nanoseconds duration = cycles / (is_realistic() ? kRealisticGigahertz : 1);
  int device = current_device();
  begin_kernel(device);
  StateLock lock;
  card_of(device).count_kernel(
      current_stream(device).occupy(now(), std::max<Nanoseconds>(duration, 0)));
}

}  // namespace emulator
