#include "pinned.h"

#include <bit>
#include <cstdlib>
#include <cstring>
#include <map>

#include "flights.h"

namespace emulator {
namespace {

struct PinnedRange {
  size_t size;
  bool registered;  // the program's own memory, as opposed to the allocator's
  History history = {};
  int last_device = -1;  // that has copied to or from it
};

auto& pinned_ranges = *new std::map<const char*, PinnedRange>;
auto& pinned_cache = *new std::multimap<size_t, char*>;

// The first range that ends after `address`.
auto range_after(const char* address) {
  auto range = pinned_ranges.upper_bound(address);
  if (range != pinned_ranges.begin()) {
    auto before = std::prev(range);
    if (address < before->first + before->second.size) {
      return before;
    }
  }
  return range;
}

// Returns the size of the range that started at `address`, or 0 if there was no such range.
size_t unpin(char* address, bool registered) {
  size_t size;
  {
    StateLock lock;
    auto range = pinned_ranges.find(address);
    if (range == pinned_ranges.end() || range->second.registered != registered) {
      return 0;
    }
    if (!registered && range->second.last_device >= 0) {
      record_event_in_destructor(range->second.last_device);
    }
    size = range->second.size;
    pinned_ranges.erase(range);
  }
  // Freeing during a copy is legal, because PyTorch holds the block back until the copy is over.
  land_overlapping(address, size, true);
  return size;
}

void free_pinned(void* pointer) {
  char* address = static_cast<char*>(pointer);
  if (size_t size = unpin(address, false)) {
    StateLock lock;
    pinned_cache.emplace(size, address);
  }
}

// Like PyTorch's, it rounds up to a power of two and keeps what is freed.
class PinnedAllocator : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t size) override {
    if (size == 0) {
      return {nullptr, c10::Device(c10::kCPU)};
    }
    use_any_context();
    constexpr size_t kAlignment = 512;
    size = std::bit_ceil(std::max(size, kAlignment));
    char* address = take_cached(size);
    if (!address) {
      sleep_until(now() + machine()->pinning_latency);
      address = static_cast<char*>(aligned_alloc(kAlignment, size));
    }
    check(address ? kSuccess : kOutOfMemory);
    StateLock lock;
    pinned_ranges.emplace(address, PinnedRange{size, false});
    return {address, address, &free_pinned, c10::Device(c10::kCPU)};
  }

  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }

 private:
  static char* take_cached(size_t size) {
    StateLock lock;
    auto cached = pinned_cache.extract(size);
    return cached ? cached.mapped() : nullptr;
  }

  // Pinning needs a context. PyTorch uses one that exists before it makes another.
  static void use_any_context() {
    for (int device = 0; device < device_count(); device++) {
      if (has_context(device) && !in_bad_fork()) {
        return;
      }
    }
    use_device(current_device());
  }
};

}  // namespace

c10::Allocator* pinned_allocator() {
  static auto* allocator = new PinnedAllocator;
  return allocator;
}

bool is_pinned(const void* pointer) {
  auto* address = static_cast<const char*>(pointer);
  StateLock lock;
  auto range = range_after(address);
  return range != pinned_ranges.end() && range->first <= address;
}

void empty_pinned_cache() {
  StateLock lock;
  for (auto [size, address] : pinned_cache) {
    free(address);
  }
  pinned_cache.clear();
}

Status register_host_memory(char* address, size_t size) {
  if (Status error = address && size ? open_context(current_device()) : kInvalidValue) {
    return error;
  }
  if (double rate = machine()->registering_rate) {
    sleep_until(now() + static_cast<Nanoseconds>(size / rate * 1e9));
  }
  StateLock lock;
  auto range = range_after(address);
  if (range != pinned_ranges.end() && range->first < address + size) {
    return kAlreadyRegistered;
  }
  pinned_ranges.emplace(address, PinnedRange{size, true});
  return kSuccess;
}

Status unregister_host_memory(char* address) {
  return unpin(address, true) ? kSuccess : kNotRegistered;
}

void access_pinned(const char* address, Access access) {
  auto range = range_after(address);
  if (range != pinned_ranges.end() && range->first <= address) {
    access.region.offset += address - range->first;
    range->second.last_device = access.step.stream->device;
    range->second.history.check_and_add(std::move(access));
  }
}

}  // namespace emulator
