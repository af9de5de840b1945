#include "allocator.h"

#include <c10/core/CPUAllocator.h>

#include <cstring>
#include <regex>

#include "waits.h"

namespace emulator {
namespace {

using c10::CachingAllocator::StatArray;
using c10::CachingDeviceAllocator::DeviceStats;

std::atomic<bool> checking_frees = true;

void check_free(const Block& block) {
  for (const Access* access : block.history.unfinished()) {
    const Stream* user = access->step.stream;
    if (!block.recorded_streams.contains(user) && !block.stream->follows(access->step)) {
      report_violation("premature free: a tensor allocated on " + block.stream->name() +
                       " was freed while " + access->operation + " on " + user->name() +
                       " may still be using it; call record_stream, or wait first");
    }
  }
}

void free_block(void* context) {
  auto* block = static_cast<Block*>(context);
  StateLock lock;
  for (const Stream* user : block->recorded_streams) {
    record_event_in_destructor(user->device);
  }
  if (checking_frees && open_context(block->stream->device) == kSuccess) {
    check_free(*block);
  }
  cache_of(block->stream->device).free(block);
}

void release_cache(int device) {
  {
    StateLock lock;
    if (!cache_of(device).holds_free_blocks()) {
      return;
    }
  }
  use_device(device);
  stall(device, mark_device(device).time);  // cudaFree waits for the whole device
  StateLock lock;
  cache_of(device).release_free_blocks();
}

Block* try_allocate(Stream& stream, int64_t size) {
  Block* block;
  {
    StateLock lock;
    Cache& cache = cache_of(stream.device);
    if ((block = cache.take_cached(stream, size))) {
      return block;
    }
    block = cache.take_from_driver(stream, size);
  }
  sleep_until(now() + card_of(stream.device).allocation_latency);
  return block;
}

Block* allocate_block(int device, int64_t size) {
  use_device(device);
  if (card_of(device).allocation_fault.fires()) {
    throw_out_of_memory(device, size);
  }
  Stream& stream = current_stream(device);
  if (Block* block = try_allocate(stream, size)) {
    return block;
  }
  release_cache(device);
  {
    StateLock lock;
    cache_of(device).stats.num_alloc_retries++;
  }
  if (Block* block = try_allocate(stream, size)) {
    return block;
  }
  throw_out_of_memory(device, size);
}

template <typename Action>
void for_each_stat(DeviceStats& stats, Action action) {
  for (StatArray* array : {&stats.allocation, &stats.segment, &stats.active, &stats.inactive_split,
                           &stats.allocated_bytes, &stats.reserved_bytes, &stats.active_bytes,
                           &stats.inactive_split_bytes, &stats.requested_bytes}) {
    std::for_each(array->begin(), array->end(), action);
  }
}

class DeviceAllocator : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(size_t size) override { return adopt({}, size); }

  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }

  bool initialized() override { return true; }

  void emptyCache(c10::MempoolId_t) override {
    for (int device = 0; device < kMaxGpus; device++) {
      if (has_context(device)) {
        release_cache(device);
      }
    }
  }

  void recordStream(const c10::DataPtr& pointer, c10::Stream stream) override {
    TORCH_CHECK(stream.device_type() == c10::kCUDA, "Expected a CUDA stream, but got ", stream);
    Block* block = block_of(pointer);
    const Stream* user = &stream_of(stream.device_index(), stream.id());
    if (block && user != block->stream) {
      StateLock lock;
      block->recorded_streams.insert(user);
    }
  }

  DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    StateLock lock;
    return cache_of(device).stats;
  }

  void resetAccumulatedStats(c10::DeviceIndex device) override {
    StateLock lock;
    DeviceStats& stats = cache_of(device).stats;
    for_each_stat(stats, [](auto& stat) { stat.reset_accumulated(); });
    stats.num_alloc_retries = stats.num_ooms = stats.num_device_alloc = stats.num_device_free = 0;
  }

  void resetPeakStats(c10::DeviceIndex device) override {
    StateLock lock;
    for_each_stat(cache_of(device).stats, [](auto& stat) { stat.reset_peak(); });
  }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex device) override {
    use_device(device);
    return {free_memory(device), total_memory(device)};
  }
};

}  // namespace

void throw_out_of_memory(int device, int64_t requested) {
  using c10::CachingAllocator::format_size;
  card_of(device).counters[kOoms]++;
  StateLock lock;
  Cache& cache = cache_of(device);
  cache.stats.num_ooms++;
  int64_t allocated = cache.stats.allocated_bytes[0].current;
  int64_t reserved = cache.stats.reserved_bytes[0].current;
  std::string wanted = "Tried to allocate " + format_size(Cache::segment_size(requested));
  if (std::string text = error_text("out_of_memory", ""); !text.empty()) {
    static const std::regex size("Tried to allocate [0-9.]+ [A-Za-z]+");
    C10_THROW_ERROR(OutOfMemoryError, std::regex_replace(text, size, wanted));
  }
  C10_THROW_ERROR(
      OutOfMemoryError,
      c10::str("CUDA out of memory. ", wanted,
               ". GPU ", device, " has a total capacity of ", format_size(total_memory(device)),
               " of which ", format_size(free_memory(device)),
               " is free. Including non-PyTorch memory, this process has ",
               format_size(reserved + machine()->context_bytes), " memory in use. ",
               cache.fraction < 1 ? format_size(cache.allowed_bytes(device)) + " allowed; " : "",
               "Of the allocated memory ", format_size(allocated), " is allocated by PyTorch, and ",
               format_size(reserved - allocated),
               " is reserved by PyTorch but unallocated. If reserved but unallocated memory is "
               "large try setting PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True to avoid "
               "fragmentation."));
}

c10::DeviceAllocator* device_allocator() {
  static auto* allocator = new DeviceAllocator;
  return allocator;
}

c10::DataPtr adopt(c10::DataPtr bytes, size_t size) {
  c10::Device device(c10::kCUDA, current_device());
  if (size == 0) {
    return {nullptr, device};
  }
  TORCH_CHECK_WITH(OutOfMemoryError, size < (size_t{1} << 60),
                   "CUDA out of memory. Tried to allocate more than 1EB memory.");
  Block* block = allocate_block(device.index(), size);
  std::unique_ptr<void, c10::DeleterFnPtr> free_on_error(block, &free_block);
  if (bytes) {
    block->bytes = std::move(bytes);
  } else if (!block->bytes) {
    block->bytes = c10::GetDefaultCPUAllocator()->allocate(size);
  }
  return {block->bytes.get(), free_on_error.release(), &free_block, device};
}

Block* block_of(const c10::DataPtr& pointer) {
  return pointer.cast_context<Block>(&free_block);
}

Cache& cache_of(int device) {
  static auto* caches = new Cache[kMaxGpus];
  TORCH_CHECK(device >= 0 && device < device_count(), "Invalid device argument ", device);
  return caches[device];
}

void stop_checking_frees() {
  checking_frees = false;
}

}  // namespace emulator
