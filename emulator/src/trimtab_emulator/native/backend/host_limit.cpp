#include "host_limit.h"

#include <c10/core/CPUAllocator.h>

#include "allocator.h"

namespace emulator {
namespace {

// Below this, an allocation may be a CPU kernel's scratch, which a real card would not need.
constexpr size_t kLargestScratch = 1 << 30;

thread_local int limiting_device = -1;

class LimitedAllocator : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t size) override {
    if (size > kLargestScratch && limiting_device >= 0 && size > size_t(machine()->memory)) {
      throw_out_of_memory(limiting_device, size);
    }
    return plain_->allocate(size);
  }

  c10::DeleterFnPtr raw_deleter() const override { return plain_->raw_deleter(); }

  void copy_data(void* to, const void* from, size_t size) const override {
    plain_->copy_data(to, from, size);
  }

 private:
  c10::Allocator* plain_ = c10::GetDefaultCPUAllocator();
};

const c10::AllocatorRegisterer<c10::kCPU> limit_registration(new LimitedAllocator);

}  // namespace

HostLimit::HostLimit(int device) : outer_device_(std::exchange(limiting_device, device)) {}

HostLimit::~HostLimit() {
  limiting_device = outer_device_;
}

}  // namespace emulator
