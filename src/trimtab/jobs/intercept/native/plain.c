// Plain and pitched allocations, and the sizes that a card is said to have.
#include "process.h"

static size_t least(size_t a, size_t b) {
  return a < b ? a : b;
}

static void report_total(size_t* total) {
  if (total && account->total) {
    *total = least(*total, account->total);
  }
}

CUresult hook_cuDeviceTotalMem_v2(size_t* total, CUdevice device) {
  CUresult error = real.cuDeviceTotalMem_v2(total, device);
  if (!error && card_of(device)) {
    report_total(total);
  }
  return error;
}

CUresult hook_cuMemGetInfo_v2(size_t* free, size_t* total) {
  CUresult error = real.cuMemGetInfo_v2(free, total);
  struct card* card = error ? NULL : current_card();
  if (card) {
    prepare();
    lock();
    recount_pools();
    measure_if_due(card);
    size_t used = account_used(card->index), limit = account->limit;
    unlock();
    limit = limit ? limit : account->total;
    if (free && limit) {
      *free = least(*free, limit - least(used, limit));
    }
    report_total(total);
  }
  return error;
}

static bool begin_allocation(struct card* card, size_t bytes) {
  prepare();
  lock();
  bool is_admitted = admit(card, bytes);
  if (!is_admitted) {
    conclude(card, bytes, CUDA_ERROR_OUT_OF_MEMORY);
  }
  unlock();
  return is_admitted;
}

// The driver has taken `bytes`, which may be more than was admitted.
static CUresult end_allocation(struct card* card, size_t admitted, size_t bytes,
                               CUdeviceptr* address, CUresult error) {
  struct entry entry = {.key = error ? 0 : *address, .bytes = bytes, .card = card};
  real.cuCtxGetCurrent(&entry.context);
  lock();
  bool is_kept = !error && table_put(&self.allocations, entry);
  settle(card, admitted, is_kept ? bytes : 0);
  bool is_over = is_kept && bytes > admitted && !admit(card, 0);
  error = conclude(card, admitted, is_over ? CUDA_ERROR_OUT_OF_MEMORY : error);
  unlock();
  if (is_over) {
    hook_cuMemFree_v2(entry.key);
    *address = 0;  // A program may test that, rather than the result.
  }
  return error;
}

CUresult hook_cuMemAlloc_v2(CUdeviceptr* address, size_t bytes) {
  struct card* card = bytes ? current_card() : NULL;
  if (!card) {
    return real.cuMemAlloc_v2(address, bytes);
  }
  if (!begin_allocation(card, bytes)) {
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
  return end_allocation(card, bytes, bytes, address, real.cuMemAlloc_v2(address, bytes));
}

CUresult hook_cuMemAllocPitch_v2(CUdeviceptr* address, size_t* pitch, size_t width, size_t height,
                                 unsigned element) {
  size_t bytes;
  bool is_possible = !__builtin_mul_overflow(width, height, &bytes) && bytes;
  struct card* card = is_possible ? current_card() : NULL;
  if (!card) {
    return real.cuMemAllocPitch_v2(address, pitch, width, height, element);
  }
  if (!begin_allocation(card, bytes)) {
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
  CUresult error = real.cuMemAllocPitch_v2(address, pitch, width, height, element);
  return end_allocation(card, bytes, error ? 0 : *pitch * height, address, error);
}

// The entry goes first, since another thread may get the same address as soon as it is free.
static struct entry begin_free(CUdeviceptr address) {
  struct entry taken = {0};
  if (is_accounted()) {
    lock();
    struct entry* entry = table_find(&self.allocations, address);
    if (entry) {
      taken = *entry;
      taken.card->freeing++;
      table_remove(&self.allocations, entry);
    }
    unlock();
  }
  return taken;
}

static CUresult end_free(struct entry entry, CUresult error) {
  if (entry.card) {
    lock();
    entry.card->freeing--;
    if (!error || !table_put(&self.allocations, entry)) {
      give_back(entry.card, entry.bytes);
    }
    measure_if_due(entry.card);
    unlock();
  }
  return error;
}

CUresult hook_cuMemFree_v2(CUdeviceptr address) {
  struct entry entry = begin_free(address);
  CUresult error = end_free(entry, real.cuMemFree_v2(address));
  if (!entry.card && is_accounted()) {  // It may have come from a pool.
    lock();
    recount_pools();
    unlock();
  }
  return error;
}

CUresult hook_cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
  struct entry entry = begin_free(address);
  return end_free(entry, real.cuMemFreeAsync(address, stream));
}

CUresult hook_cuMemFreeAsync_ptsz(CUdeviceptr address, CUstream stream) {
  struct entry entry = begin_free(address);
  return end_free(entry, real.cuMemFreeAsync_ptsz(address, stream));
}
