// Contexts. Each takes memory of its own, and its plain allocations end with it.
#include "process.h"
#include "waits.h"

static struct card* prepared_card(CUdevice device) {
  struct card* card = card_of(device);
  if (card) {
    prepare();
  }
  return card;
}

// Its size is known only once it exists. If the job has no room for it, the caller must end it.
static CUresult count_context(struct card* card, CUcontext* context, CUresult error) {
  if (card) {
    lock();
    if (!error && !table_find(&self.contexts, (uintptr_t)*context)) {
      table_put(&self.contexts, (struct entry){.key = (uintptr_t)*context, .card = card});
      card->contexts++;
      measure(card);
      error = admit(card, 0) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
    }
    conclude(card, 0, error);
    unlock();
  }
  return error;
}

static void forget_context(CUcontext context) {
  struct entry* entry = table_find(&self.contexts, (uintptr_t)context);
  if (entry) {
    entry->card->contexts--;
    table_remove(&self.contexts, entry);
  }
  for (size_t place = 0; (entry = table_next(&self.allocations, &place));) {
    if (entry->context == context) {
      give_back(entry->card, entry->bytes);
      table_remove(&self.allocations, entry);
    } else {
      place++;
    }
  }
}

// Taken first, since another thread's next context or allocation may get the same address. The
// memory is then counted as unseen, until it has gone.
CUresult hook_cuCtxDestroy_v2(CUcontext context) {
  struct card* card = NULL;
  if (is_accounted()) {
    lock();
    struct entry* entry = table_find(&self.contexts, (uintptr_t)context);
    if (entry && entry->card->primary != context) {
      card = entry->card;
      forget_context(context);
      measure(card);
    }
    unlock();
  }
  CUresult error = real.cuCtxDestroy_v2(context);
  if (card) {
    lock();
    measure(card);
    unlock();
  }
  return error;
}

static CUresult created(struct card* card, CUcontext* context, CUresult error) {
  CUresult result = count_context(card, context, error);
  if (result != error) {
    hook_cuCtxDestroy_v2(*context);
    *context = NULL;
  }
  return result;
}

CUresult hook_cuCtxCreate_v2(CUcontext* context, unsigned flags, CUdevice device) {
  struct card* card = prepared_card(device);
  return created(card, context, real.cuCtxCreate_v2(context, sleeping(flags), device));
}

CUresult hook_cuCtxCreate_v3(CUcontext* context, void* affinities, int count, unsigned flags,
                             CUdevice device) {
  struct card* card = prepared_card(device);
  CUresult error = real.cuCtxCreate_v3(context, affinities, count, sleeping(flags), device);
  return created(card, context, error);
}

CUresult hook_cuCtxCreate_v4(CUcontext* context, void* options, unsigned flags, CUdevice device) {
  struct card* card = prepared_card(device);
  return created(card, context, real.cuCtxCreate_v4(context, options, sleeping(flags), device));
}

static CUresult after_reset(CUdevice device, CUresult error) {
  if (error) {
    return error;
  }
  struct card* card = card_of(device);
  if (card) {
    lock();
    forget_context(card->primary);
    measure(card);
    unlock();
  }
  make_primary_sleep(device);  // Its flags may have gone with it.
  return error;
}

// The last release resets it.
static CUresult after_release(CUdevice device, CUresult error) {
  unsigned flags;
  int is_active;
  bool has_ended =
      !error && !real.cuDevicePrimaryCtxGetState(device, &flags, &is_active) && !is_active;
  return has_ended ? after_reset(device, error) : error;
}

CUresult hook_cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  struct card* card = prepared_card(device);
  make_primary_sleep(device);
  CUresult error = real.cuDevicePrimaryCtxRetain(context, device);
  if (card && !error) {
    lock();
    card->primary = *context;
    unlock();
  }
  CUresult result = count_context(card, context, error);
  if (result != error) {
    hook_cuDevicePrimaryCtxRelease(device);
    *context = NULL;
  }
  return result;
}

CUresult hook_cuDevicePrimaryCtxRelease(CUdevice device) {
  return after_release(device, real.cuDevicePrimaryCtxRelease(device));
}

CUresult hook_cuDevicePrimaryCtxRelease_v2(CUdevice device) {
  return after_release(device, real.cuDevicePrimaryCtxRelease_v2(device));
}

CUresult hook_cuDevicePrimaryCtxReset(CUdevice device) {
  return after_reset(device, real.cuDevicePrimaryCtxReset(device));
}

CUresult hook_cuDevicePrimaryCtxReset_v2(CUdevice device) {
  return after_reset(device, real.cuDevicePrimaryCtxReset_v2(device));
}
