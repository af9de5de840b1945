// Stream-ordered allocations. A pool keeps what is freed, and the card is no emptier for that. So
// what counts is the memory that each pool has reserved, which the driver is asked for.
#include "process.h"

// Gives the thread's mode before. Unless it is relaxed, to read or trim a pool ruins any graph that
// the program is capturing, even in another thread.
static int set_capture_mode(int mode) {
  real.cuThreadExchangeStreamCaptureMode(&mode);
  return mode;
}

static size_t attribute(const struct entry* pool, int which) {
  uint64_t bytes;
  int mode = set_capture_mode(CAPTURE_RELAXED);
  CUresult error = real.cuMemPoolGetAttribute((CUpool)pool->key, which, &bytes);
  set_capture_mode(mode);
  return error ? pool->bytes : bytes;
}

static void recount(struct entry* pool, size_t admitted) {
  size_t before = pool->bytes;
  pool->bytes = attribute(pool, POOL_RESERVED_BYTES);
  if (admitted || pool->bytes != before) {
    pool->card->counted -= before;
    settle(pool->card, admitted, pool->bytes);
  }
}

void recount_pools(void) {
  struct entry* pool;
  for (size_t place = 0; (pool = table_next(&self.pools, &place)); place++) {
    recount(pool, 0);
  }
}

void trim_pools(struct card* card) {
  struct entry* pool;
  for (size_t place = 0; (pool = table_next(&self.pools, &place)); place++) {
    if (pool->card == card) {
      int mode = set_capture_mode(CAPTURE_RELAXED);
      real.cuMemPoolTrimTo((CUpool)pool->key, 0);
      set_capture_mode(mode);
      recount(pool, 0);
    }
  }
}

// After a call in which pools may have shrunk. Other processes of the job may want the room.
static CUresult recounted(CUresult error) {
  if (self.has_pools && is_accounted()) {
    lock();
    recount_pools();
    unlock();
  }
  return error;
}

static void add_pool(CUpool pool, struct card* card) {
  lock();
  if (!table_find(&self.pools, (uintptr_t)pool)) {
    table_put(&self.pools, (struct entry){.key = (uintptr_t)pool, .card = card});
    self.has_pools = true;
  }
  unlock();
}

static bool is_known(CUpool pool) {
  lock();
  bool is_found = table_find(&self.pools, (uintptr_t)pool);
  unlock();
  return is_found;
}

// Whether a pool's memory is on one of the job's cards. Default pools are added on first use.
static bool is_counted(CUpool pool) {
  if (!is_accounted()) {
    return false;
  }
  int count;
  if (!is_known(pool) && real.cuDeviceGetCount(&count) == CUDA_SUCCESS) {
    for (CUdevice device = 0; device < count; device++) {
      CUpool usual;
      struct card* card = card_of(device);
      if (card && real.cuDeviceGetDefaultMemPool(&usual, device) == CUDA_SUCCESS && usual == pool) {
        add_pool(pool, card);
      }
    }
  }
  return is_known(pool);
}

// In a capture nothing is allocated yet, and the graph will own the memory.
static bool is_capturing(CUstream stream) {
  int status;
  return real.cuStreamIsCapturing(stream, &status) != CUDA_SUCCESS || status;
}

// The pool that cuMemAllocAsync would use, or null.
static CUpool pool_of(CUstream stream) {
  CUdevice device;
  CUpool pool;
  bool has_device = (real.cuStreamGetDevice && !real.cuStreamGetDevice(stream, &device)) ||
                    !real.cuCtxGetDevice(&device);
  return has_device && !real.cuDeviceGetMemPool(&pool, device) ? pool : NULL;
}

static CUresult ask_driver(CUdeviceptr* address, size_t bytes, CUpool chosen, CUstream stream) {
  return chosen ? real.cuMemAllocFromPoolAsync(address, bytes, chosen, stream)
                : real.cuMemAllocAsync(address, bytes, stream);
}

// The least by which the pool must grow.
static size_t shortfall(struct entry* pool, size_t bytes) {
  recount(pool, 0);
  size_t used = attribute(pool, POOL_USED_BYTES),
         spare = pool->bytes > used ? pool->bytes - used : 0;
  return bytes > spare ? bytes - spare : 0;
}

// Making room may trim this very pool, which must then grow by more.
static bool admit_growth(struct entry* pool, size_t bytes, size_t* growth) {
  for (*growth = shortfall(pool, bytes); *growth; *growth = shortfall(pool, bytes)) {
    size_t before = pool->bytes;
    if (!admit(pool->card, *growth)) {
      return false;
    }
    if (pool->bytes >= before) {
      break;
    }
    settle(pool->card, *growth, 0);
  }
  return true;
}

// `chosen` is null for the pool of the stream's card.
static CUresult allocate(CUdeviceptr* address, size_t bytes, CUpool chosen, CUstream stream) {
  CUpool which = !bytes || is_capturing(stream) ? NULL : chosen ? chosen : pool_of(stream);
  if (!which || !is_counted(which)) {
    return ask_driver(address, bytes, chosen, stream);
  }
  prepare();
  lock();  // Throughout, so that no other thread counts the pool's growth a second time.
  struct entry* pool = table_find(&self.pools, (uintptr_t)which);
  if (!pool) {  // Another thread has destroyed it.
    unlock();
    return ask_driver(address, bytes, chosen, stream);
  }
  struct card* card = pool->card;
  size_t growth;
  CUresult error = CUDA_ERROR_OUT_OF_MEMORY;
  bool is_over = false;
  if (admit_growth(pool, bytes, &growth)) {
    size_t expected = pool->bytes + growth;
    error = ask_driver(address, bytes, chosen, stream);
    recount(pool, growth);
    // Pools grow in whole chunks, and their spare memory may be in pieces that are too small.
    is_over = !error && pool->bytes > expected && !admit(card, 0);
  }
  error = conclude(card, bytes, is_over ? CUDA_ERROR_OUT_OF_MEMORY : error);
  unlock();
  if (is_over) {
    real.cuMemFreeAsync(*address, stream);
    *address = 0;
    real.cuStreamSynchronize(stream);  // Only then can the pool give it back.
    hook_cuMemPoolTrimTo(which, 0);
  }
  return error;
}

// The _ptsz functions differ from the others only in what the null stream means.
static CUstream per_thread(CUstream stream) {
  return stream ? stream : STREAM_PER_THREAD;
}

CUresult hook_cuMemAllocAsync(CUdeviceptr* address, size_t bytes, CUstream stream) {
  return allocate(address, bytes, NULL, stream);
}

CUresult hook_cuMemAllocAsync_ptsz(CUdeviceptr* address, size_t bytes, CUstream stream) {
  return allocate(address, bytes, NULL, per_thread(stream));
}

CUresult hook_cuMemAllocFromPoolAsync(CUdeviceptr* address, size_t bytes, CUpool pool,
                                      CUstream stream) {
  return pool ? allocate(address, bytes, pool, stream)
              : real.cuMemAllocFromPoolAsync(address, bytes, pool, stream);
}

CUresult hook_cuMemAllocFromPoolAsync_ptsz(CUdeviceptr* address, size_t bytes, CUpool pool,
                                           CUstream stream) {
  return hook_cuMemAllocFromPoolAsync(address, bytes, pool, per_thread(stream));
}

CUresult hook_cuMemPoolCreate(CUpool* pool, const CUplacement* placement) {
  CUresult error = real.cuMemPoolCreate(pool, placement);
  struct card* card = error ? NULL : card_at(placement);
  if (card) {
    add_pool(*pool, card);
  }
  return error;
}

// What is still allocated from it stays on the card, and is measured as unseen from then on.
CUresult hook_cuMemPoolDestroy(CUpool which) {
  if (!is_accounted()) {
    return real.cuMemPoolDestroy(which);
  }
  lock();
  CUresult error = real.cuMemPoolDestroy(which);
  struct entry* pool = error ? NULL : table_find(&self.pools, (uintptr_t)which);
  if (pool) {
    struct card* card = pool->card;
    give_back(card, pool->bytes);
    table_remove(&self.pools, pool);
    measure(card);
  }
  unlock();
  return error;
}

CUresult hook_cuMemPoolTrimTo(CUpool pool, size_t kept) {
  return recounted(real.cuMemPoolTrimTo(pool, kept));
}

CUresult hook_cuCtxSynchronize(void) {
  return recounted(real.cuCtxSynchronize());
}

CUresult hook_cuCtxSynchronize_v2(CUcontext context) {
  return recounted(real.cuCtxSynchronize_v2(context));
}

CUresult hook_cuEventSynchronize(CUevent event) {
  return recounted(real.cuEventSynchronize(event));
}

CUresult hook_cuStreamSynchronize(CUstream stream) {
  return recounted(real.cuStreamSynchronize(stream));
}

CUresult hook_cuStreamSynchronize_ptsz(CUstream stream) {
  return recounted(real.cuStreamSynchronize_ptsz(stream));
}
