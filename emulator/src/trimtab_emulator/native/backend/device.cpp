// Registers the `cuda` device type, which a CPU-only build of PyTorch leaves vacant.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "allocator.h"
#include "generator.h"
#include "pinned.h"
#include "waits.h"

namespace emulator {
namespace {

int index_or_current(c10::Device device) {
  return device.has_index() ? device.index() : current_device();
}

c10::Stream wrap_stream(int device, int id) {
  return c10::Stream(c10::Stream::UNSAFE, c10::Device(c10::kCUDA, device), id);
}

Stream& use_stream(const c10::Stream& stream) {
  use_device(stream.device_index());
  return stream_of(stream.device_index(), stream.id());
}

class Guard : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return device_count(); }
  c10::Device getDevice() const override { return c10::Device(c10::kCUDA, current_device()); }

  void setDevice(c10::Device device) const override {
    check(device.index() < device_count() ? kSuccess : kInvalidDevice);
    uncheckedSetDevice(device);
  }

  void uncheckedSetDevice(c10::Device device) const noexcept override {
    current_device() = index_or_current(device);
  }

  c10::Device exchangeDevice(c10::Device device) const override {
    c10::Device before = getDevice();
    setDevice(device);
    return before;
  }

  c10::Stream getStream(c10::Device device) const override {
    int index = index_or_current(device);
    return wrap_stream(index, current_stream_id(index));
  }

  c10::Stream getDefaultStream(c10::Device device) const override {
    return wrap_stream(index_or_current(device), 0);
  }

  c10::Stream getStreamFromGlobalPool(c10::Device device, bool high_priority) const override {
    int index = index_or_current(device);
    use_device(index);
    return wrap_stream(index, next_pooled_stream_id(index, high_priority));
  }

  c10::Stream getNewStream(c10::Device device, int priority) const override {
    return getStreamFromGlobalPool(device, priority < 0);
  }

  c10::Stream exchangeStream(c10::Stream stream) const override {
    int device = stream.device_index();
    return wrap_stream(device, std::exchange(current_stream_id(device), stream.id()));
  }

  bool queryStream(const c10::Stream& stream) const override {
    return query(mark_stream(use_stream(stream)));
  }

  void synchronizeStream(const c10::Stream& stream) const override {
    synchronize(mark_stream(use_stream(stream)));
  }

  void synchronizeDevice(c10::DeviceIndex index) const override {
    synchronize(mark_device(index < 0 ? current_device() : index));
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex event_device,
              c10::EventFlag) const override {
    TORCH_CHECK(event_device < 0 || event_device == stream.device_index(), "Event device ",
                int{event_device}, " does not match recording stream's device ",
                int{stream.device_index()}, ".");
    Stream& recorded = use_stream(stream);
    StateLock lock;
    if (!*event) {
      *event = new Mark;
    }
    *static_cast<Mark*>(*event) = recorded.mark();
  }

  void block(void* event, const c10::Stream& stream) const override {
    if (event) {
      Stream& waiter = use_stream(stream);
      StateLock lock;
      waiter.wait_for(*static_cast<Mark*>(event));
    }
  }

  bool queryEvent(void* event) const override { return !event || query(mark_of(event)); }

  void synchronizeEvent(void* event) const override {
    if (event) {
      synchronize(mark_of(event));
    }
  }

  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    return elapsed_milliseconds(mark_of(start), mark_of(end));
  }

  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Mark*>(event);
  }

  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    device_allocator()->recordStream(data, stream);
  }
};

class Hooks : public at::CUDAHooksInterface {
 public:
  explicit Hooks(at::CUDAHooksArgs) {}

  void init() const override { mark_initialised(); }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return hasCUDA(); }
  bool hasCUDA() const override { return device_count() > 0; }
  int getNumGPUs() const override { return device_count(); }
  c10::DeviceIndex deviceCount() const override { return device_count(); }
  c10::DeviceIndex current_device() const override { return emulator::current_device(); }
  c10::DeviceIndex getCurrentDevice() const override { return emulator::current_device(); }
  bool hasPrimaryContext(c10::DeviceIndex device) const override { return has_context(device); }
  bool isPinnedPtr(const void* address) const override { return is_pinned(address); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator(); }
  c10::Allocator* getCUDADeviceAllocator() const override { return device_allocator(); }
  std::string showConfig() const override { return "  - CUDA devices are emulated\n"; }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex device) const override {
    return default_generator(device);
  }

  at::Generator getNewGenerator(c10::DeviceIndex device) const override {
    return new_generator(device);
  }
};

C10_REGISTER_GUARD_IMPL(CUDA, Guard);
const c10::AllocatorRegisterer<c10::kCUDA> allocator_registration(device_allocator());

}  // namespace
}  // namespace emulator

namespace at {
using CUDAHooks = emulator::Hooks;  // PyTorch looks the class up by this name
REGISTER_CUDA_HOOKS(CUDAHooks)
}  // namespace at
