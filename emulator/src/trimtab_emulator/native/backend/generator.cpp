#include "generator.h"

#include <ATen/CPUGeneratorImpl.h>

#include "state.h"

namespace emulator {
namespace {

// A real card and the CPU draw different numbers from one seed, and programs must not count on
// more.
constexpr uint64_t kSeedMask = 0x5bd1e995;

struct DeviceGenerator : c10::GeneratorImpl {
  DeviceGenerator(c10::Device device, at::Generator source)
      : GeneratorImpl(device, c10::DispatchKeySet(c10::DispatchKey::CUDA)),
        host(std::move(source)) {}

  void set_current_seed(uint64_t seed) override { impl()->set_current_seed(seed ^ kSeedMask); }
  uint64_t current_seed() const override { return impl()->current_seed() ^ kSeedMask; }
  uint64_t seed() override { return impl()->seed() ^ kSeedMask; }
  void set_state(const c10::TensorImpl& state) override { impl()->set_state(state); }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override { return impl()->get_state(); }
  GeneratorImpl* clone_impl() const override { return new DeviceGenerator(device_, host.clone()); }

  // The state is all in get_state, so pickling, which also saves the offset, loses nothing.
  uint64_t get_offset() const override { return 0; }
  void set_offset(uint64_t offset) override {
    TORCH_CHECK_NOT_IMPLEMENTED(offset == 0, "Emulated CUDA generators have no Philox offset");
  }

  GeneratorImpl* impl() const { return host.unsafeGetGeneratorImpl(); }

  at::Generator host;
};

}  // namespace

at::Generator new_generator(int device) {
  return at::make_generator<DeviceGenerator>(
      c10::Device(c10::kCUDA, device),
      at::detail::createCPUGenerator(c10::default_rng_seed_val ^ kSeedMask));
}

at::Generator& default_generator(int device) {
  static auto* generators = [] {
    auto* all = new at::Generator[kMaxGpus];
    for (int i = 0; i < kMaxGpus; i++) {
      all[i] = new_generator(i);
    }
    return all;
  }();
  check(device < device_count() ? kSuccess : kInvalidDevice);
  return generators[device < 0 ? current_device() : device];
}

at::Generator host_generator(const at::Generator& generator) {
  TORCH_CHECK(generator.device().is_cuda(),
              "Expected a 'cuda' device type for generator but found '", generator.device().type(),
              "'");
  return static_cast<DeviceGenerator*>(generator.unsafeGetGeneratorImpl())->host;
}

}  // namespace emulator
