// Plain, pitched and host allocations.
#include <sys/mman.h>

#include <cstdlib>

#include "state.h"

namespace emulator::libcuda {
namespace {

constexpr size_t kPitch = 512;

void remove_allocation(std::map<char*, Allocation>::iterator found) {
  auto [address, allocation] = *found;
  state().allocations.erase(found);
  munmap(address, allocation.bytes);
  if (allocation.pool) {
    return_to_pool(*allocation.pool, allocation.bytes);
  } else {
    release(gpu_of(allocation.context->device), allocation.bytes);
  }
}

}  // namespace

bool charge(int device, size_t bytes) {
  Card& card = card_of(device);
  bool is_granted =
      bytes < size_t{1} << 52 && !card.allocation_fault.fires() && reserve(gpu_of(device), bytes);
  card.counters[is_granted ? kAllocations : kOoms]++;
  return is_granted;
}

char* add_allocation(Allocation allocation) {
  void* address = mmap(nullptr, allocation.bytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (address == MAP_FAILED) {
    return nullptr;
  }
  return state().allocations.emplace(static_cast<char*>(address), allocation).first->first;
}

void free_allocations_of(const Context& context) {
  for (auto each = state().allocations.begin(); each != state().allocations.end();) {
    if (auto found = each++; found->second.context == &context) {
      remove_allocation(found);
    }
  }
}

extern "C" {

Status cuMemGetInfo_v2(size_t* free, size_t* total) {
  return in_context([&](Context& context) {
    give(free, free_bytes(gpu_of(context.device)));
    give(total, machine()->memory);
    return kSuccess;
  });
}

Status cuMemAlloc_v2(char** address, size_t bytes) {
  return in_context([&](Context& context) {
    if (!address || !bytes) {
      return kInvalidValue;
    }
    if (!charge(context.device, bytes)) {
      return kOutOfMemory;
    }
    if (!(*address = add_allocation({bytes, &context, nullptr}))) {
      release(gpu_of(context.device), bytes);
    }
    return *address ? kSuccess : kOutOfMemory;
  });
}

Status cuMemAllocPitch_v2(char** address, size_t* pitch, size_t width, size_t height,
                          unsigned element) {
  size_t bytes;
  if ((element != 4 && element != 8 && element != 16) ||
      give(pitch, (width + kPitch - 1) / kPitch * kPitch) ||
      __builtin_mul_overflow(*pitch, height, &bytes)) {
    return kInvalidValue;
  }
  return cuMemAlloc_v2(address, bytes);
}

Status cuMemFree_v2(char* address) {
  return when_ready([&] {
    auto found = state().allocations.find(address);
    if (found == state().allocations.end()) {
      return address ? kInvalidValue : kSuccess;
    }
    remove_allocation(found);
    return kSuccess;
  });
}

Status cuMemGetAddressRange_v2(char** base, size_t* bytes, char* address) {
  return in_context([&](Context&) {
    auto found = state().allocations.upper_bound(address);
    if (found == state().allocations.begin() || address >= (--found)->first + found->second.bytes) {
      return kSymbolNotFound;
    }
    give(base, found->first);
    give(bytes, found->second.bytes);
    return kSuccess;
  });
}

Status cuMemAllocHost_v2(void** address, size_t bytes) {
  return in_context([&](Context&) {
    return !address ? kInvalidValue : (*address = malloc(bytes)) ? kSuccess : kOutOfMemory;
  });
}

Status cuMemFreeHost(void* address) {
  free(address);
  return kSuccess;
}

Status cuMemHostGetDevicePointer_v2(void** on_card, void* address, unsigned) {
  return in_context([&](Context&) { return give(on_card, address); });
}

}  // extern "C"
}  // namespace emulator::libcuda
