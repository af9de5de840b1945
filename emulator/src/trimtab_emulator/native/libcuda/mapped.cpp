// Virtual memory: handles from cuMemCreate, mapped into reserved addresses.
#include <sys/mman.h>
#include <unistd.h>

#include "state.h"

namespace emulator::libcuda {

struct Physical {
  int device;
  size_t bytes;
  int references = 1;  // mappings included
  int file = -1;       // made when it is first mapped, so that mappings share their bytes
};

namespace {

constexpr size_t kGranularity = 2 << 20;
constexpr int kReservation = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

auto& physicals = *new std::set<Physical*>;
auto& mappings = *new std::map<char*, Physical*>;

void drop_reference(Physical* physical) {
  if (--physical->references == 0) {
    release(gpu_of(physical->device), physical->bytes - carried_bytes());
    if (physical->file >= 0) {
      close(physical->file);
    }
    physicals.erase(physical);
    delete physical;
  }
}

}  // namespace

int64_t& carried_bytes() {
  thread_local int64_t bytes = 0;
  return bytes;
}

extern "C" {

Status cuMemGetAllocationGranularity(size_t* granularity, const Placement*, int) {
  return when_ready([&] { return give(granularity, kGranularity); });
}

// It takes any size, and has no faults or counters, since PyTorch's back end has its own.
Status cuMemCreate(Physical** handle, size_t bytes, const Placement* placement, uint64_t) {
  if (!handle || !bytes || !placement) {
    return kInvalidValue;
  }
  if (placement->location_type != Placement{}.location_type) {
    return kUnsupported;
  }
  int device = placement->location;
  return on_device(device, [&] {
    if (bytes >= size_t{1} << 52 || !reserve(gpu_of(device), bytes - carried_bytes())) {
      return kOutOfMemory;
    }
    return give(handle, *physicals.insert(new Physical{device, bytes}).first);
  });
}

Status cuMemRelease(Physical* handle) {
  return when_ready([&] {
    if (!physicals.contains(handle)) {
      return kInvalidValue;
    }
    drop_reference(handle);
    return kSuccess;
  });
}

Status cuMemRetainAllocationHandle(Physical** handle, char* address) {
  return when_ready([&] {
    auto found = mappings.upper_bound(address);
    if (!handle || found == mappings.begin() ||
        address >= (--found)->first + found->second->bytes) {
      return kInvalidValue;
    }
    found->second->references++;
    return give(handle, found->second);
  });
}

Status cuMemAddressReserve(void** address, size_t bytes, size_t, void*, uint64_t) {
  return when_ready([&] {
    void* start = mmap(nullptr, bytes, PROT_NONE, kReservation, -1, 0);
    return start == MAP_FAILED ? kOutOfMemory : give(address, start);
  });
}

Status cuMemAddressFree(void* address, size_t bytes) {
  return when_ready([&] { return munmap(address, bytes) ? kInvalidValue : kSuccess; });
}

Status cuMemMap(char* address, size_t bytes, size_t offset, Physical* handle, uint64_t) {
  return when_ready([&] {
    if (!physicals.contains(handle) || offset || bytes != handle->bytes || bytes % kGranularity ||
        mappings.contains(address)) {
      return kInvalidValue;
    }
    if (handle->file < 0) {
      handle->file = memfd_create("trimtab-emulator-memory", MFD_CLOEXEC);
    }
    if (ftruncate(handle->file, bytes) ||
        mmap(address, bytes, PROT_NONE, MAP_SHARED | MAP_FIXED, handle->file, 0) == MAP_FAILED) {
      return kOutOfMemory;
    }
    mappings[address] = handle;
    handle->references++;
    return kSuccess;
  });
}

Status cuMemSetAccess(char* address, size_t bytes, const void*, size_t) {
  return when_ready(
      [&] { return mprotect(address, bytes, PROT_READ | PROT_WRITE) ? kInvalidValue : kSuccess; });
}

Status cuMemUnmap(char* address, size_t bytes) {
  return when_ready([&] {
    char* end = address;
    while (end < address + bytes && mappings.contains(end)) {
      end += mappings[end]->bytes;
    }
    if (end != address + bytes) {  // it takes only whole mappings
      return kInvalidValue;
    }
    mmap(address, bytes, PROT_NONE, kReservation | MAP_FIXED, -1, 0);
    for (auto each = mappings.find(address); each != mappings.end() && each->first < end;) {
      drop_reference(mappings.extract(each++).mapped());
    }
    return kSuccess;
  });
}

}  // extern "C"
}  // namespace emulator::libcuda
