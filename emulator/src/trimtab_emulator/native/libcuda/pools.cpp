// Stream-ordered allocation. A pool grows in chunks, keeps what is freed until the next wait, and
// then shrinks to its threshold. It does not fragment.
#include "state.h"

namespace emulator::libcuda {
namespace {

constexpr uint64_t kChunk = 2 << 20;
enum PoolAttribute { kThreshold = 4, kReserved = 5, kUsed = 7 };

Pool *default_pools[kMaxGpus], *chosen_pools[kMaxGpus];

uint64_t in_chunks(uint64_t bytes) {
  return (bytes + kChunk - 1) / kChunk * kChunk;
}

Pool* make_pool(int device) {
  return *state().pools.insert(new Pool{device}).first;
}

Pool* default_pool(int device) {
  return default_pools[device] ? default_pools[device] : default_pools[device] = make_pool(device);
}

Pool* current_pool(int device) {
  return chosen_pools[device] ? chosen_pools[device] : default_pool(device);
}

void trim(Pool& pool, uint64_t kept) {
  uint64_t left = in_chunks(std::max(pool.used, std::min(kept, pool.reserved)));
  if (left < pool.reserved) {
    release(gpu_of(pool.device), pool.reserved - left);
    pool.reserved = left;
  }
}

Status on_pool(Pool* pool, auto body) {
  return when_ready([&] {
    Status error = state().pools.contains(pool) ? check_captures() : kInvalidValue;
    return error ? error : body();
  });
}

}  // namespace

void shrink_pools() {
  for (Pool* pool : state().pools) {
    trim(*pool, pool->threshold);
  }
}

void return_to_pool(Pool& pool, size_t bytes) {
  pool.used -= bytes;
  if (pool.is_destroyed) {
    trim(pool, 0);
  }
}

extern "C" {

Status cuDeviceGetDefaultMemPool(Pool** pool, int device) {
  return on_device(device, [&] { return give(pool, default_pool(device)); });
}

Status cuDeviceGetMemPool(Pool** pool, int device) {
  return on_device(device, [&] { return give(pool, current_pool(device)); });
}

Status cuDeviceSetMemPool(int device, Pool* pool) {
  return on_pool(pool, [&] {
    return pool->device == device ? give(&chosen_pools[device], pool) : kInvalidValue;
  });
}

Status cuMemPoolCreate(Pool** pool, const Placement* placement) {
  if (!pool || !placement || placement->location_type != Placement{}.location_type) {
    return pool && placement ? kUnsupported : kInvalidValue;
  }
  int device = placement->location;
  return on_device(device, [&] { return give(pool, make_pool(device)); });
}

Status cuMemPoolDestroy(Pool* pool) {
  return on_pool(pool, [&] {
    if (pool == default_pools[pool->device]) {
      return kInvalidValue;
    }
    if (pool == chosen_pools[pool->device]) {
      chosen_pools[pool->device] = nullptr;
    }
    state().pools.erase(pool);
    pool->is_destroyed = true;
    trim(*pool, 0);
    return kSuccess;
  });
}

Status cuMemPoolTrimTo(Pool* pool, size_t kept) {
  return on_pool(pool, [&] {
    trim(*pool, kept);
    return kSuccess;
  });
}

Status cuMemPoolGetAttribute(Pool* pool, int attribute, uint64_t* value) {
  return on_pool(pool, [&] {
    return attribute == kThreshold  ? give(value, pool->threshold)
           : attribute == kReserved ? give(value, pool->reserved)
           : attribute == kUsed     ? give(value, pool->used)
                                    : kUnsupported;
  });
}

Status cuMemPoolSetAttribute(Pool* pool, int attribute, uint64_t* value) {
  return on_pool(pool, [&] {
    return attribute == kThreshold && value ? give(&pool->threshold, *value) : kUnsupported;
  });
}

Status cuMemAllocFromPoolAsync(char** address, size_t bytes, Pool* pool, Stream*) {
  return on_pool(pool, [&] {
    if (!address || !bytes) {
      return give(address, nullptr);
    }
    uint64_t needed = in_chunks(pool->used + std::min<uint64_t>(bytes, uint64_t{1} << 53));
    if (needed > pool->reserved && !charge(pool->device, needed - pool->reserved)) {
      return kOutOfMemory;
    }
    pool->reserved = std::max(pool->reserved, needed);
    *address = add_allocation({bytes, nullptr, pool});
    pool->used += *address ? bytes : 0;
    return *address ? kSuccess : kOutOfMemory;
  });
}

Status cuMemAllocAsync(char** address, size_t bytes, Stream* stream) {
  return on_stream(stream, [&](Stream& own) {
    return cuMemAllocFromPoolAsync(address, bytes, current_pool(own.context->device), stream);
  });
}

Status cuMemFree_v2(char* address);

// Earlier work has already used the bytes, though its time may not be over.
Status cuMemFreeAsync(char* address, Stream* stream) {
  return on_stream(stream, [&](Stream&) { return cuMemFree_v2(address); });
}

}  // extern "C"
}  // namespace emulator::libcuda
