// Memory from cuMemCreate. It lasts until its handle is released and all its mappings have gone.
#include "process.h"

CUresult hook_cuMemCreate(CUhandle* handle, size_t bytes, const CUplacement* placement,
                          uint64_t flags) {
  struct card* card = card_at(placement);
  if (!card) {
    return real.cuMemCreate(handle, bytes, placement, flags);
  }
  prepare();
  pthread_mutex_lock(&self.mapping_lock);
  lock();
  CUresult error = CUDA_ERROR_OUT_OF_MEMORY;
  if (admit(card, bytes)) {
    unlock();
    error = real.cuMemCreate(handle, bytes, placement, flags);
    lock();
    struct entry entry = {.key = error ? 0 : *handle, .bytes = bytes, .card = card};
    entry.references = 1;
    settle(card, bytes, table_put(&self.handles, entry) ? bytes : 0);
  }
  conclude(card, bytes, error);
  unlock();
  pthread_mutex_unlock(&self.mapping_lock);
  return error;
}

// While the driver may be freeing memory of any card, none of them can be measured.
static void mark_freeing(int change) {
  for (int device = 0; device < MOST_CARDS; device++) {
    self.cards[device].freeing += change;
  }
}

static bool begin_change(void) {
  if (!is_accounted()) {
    return false;
  }
  pthread_mutex_lock(&self.mapping_lock);
  lock();
  mark_freeing(1);
  unlock();
  return true;
}

static CUresult end_change(CUresult error) {
  lock();
  mark_freeing(-1);
  unlock();
  pthread_mutex_unlock(&self.mapping_lock);
  return error;
}

// Handles that were imported, or are for host memory, have no entry.
static void refer(CUhandle handle, int change) {
  lock();
  struct entry* entry = table_find(&self.handles, handle);
  if (entry && (entry->references += change) == 0) {
    give_back(entry->card, entry->bytes);
    table_remove(&self.handles, entry);
  }
  unlock();
}

CUresult hook_cuMemRelease(CUhandle handle) {
  if (!begin_change()) {
    return real.cuMemRelease(handle);
  }
  CUresult error = real.cuMemRelease(handle);
  if (!error) {
    refer(handle, -1);
  }
  return end_change(error);
}

CUresult hook_cuMemRetainAllocationHandle(CUhandle* handle, void* address) {
  if (!begin_change()) {
    return real.cuMemRetainAllocationHandle(handle, address);
  }
  CUresult error = real.cuMemRetainAllocationHandle(handle, address);
  if (!error) {
    refer(*handle, 1);
  }
  return end_change(error);
}

CUresult hook_cuMemMap(CUdeviceptr address, size_t bytes, size_t offset, CUhandle handle,
                       uint64_t flags) {
  if (!begin_change()) {
    return real.cuMemMap(address, bytes, offset, handle, flags);
  }
  CUresult error = real.cuMemMap(address, bytes, offset, handle, flags);
  struct entry mapping = {.key = address, .bytes = bytes, .handle = handle};
  if (!error && table_put(&self.mappings, mapping)) {
    refer(handle, 1);
  }
  return end_change(error);
}

// One call may cover several mappings that lie end to end.
CUresult hook_cuMemUnmap(CUdeviceptr address, size_t bytes) {
  if (!begin_change()) {
    return real.cuMemUnmap(address, bytes);
  }
  CUresult error = real.cuMemUnmap(address, bytes);
  struct entry* mapping;
  for (CUdeviceptr next = address;
       !error && next - address < bytes && (mapping = table_find(&self.mappings, next));) {
    next += mapping->bytes;
    refer(mapping->handle, -1);
    table_remove(&self.mappings, mapping);
  }
  return end_change(error);
}
