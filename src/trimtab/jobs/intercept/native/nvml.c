#include "nvml.h"

#include <stdatomic.h>
#include <stdint.h>
#include <unistd.h>

#include "symbols.h"

struct holder {
  unsigned pid;
  int64_t bytes;  // negative if unknown
  unsigned gpu_instance, compute_instance;
};

static int (*_Atomic find_card)(const char*, void**);
static int (*_Atomic list_holders)(void*, unsigned*, struct holder*);
static atomic_bool is_tried;

void nvml_load(void) {
  if (is_tried) {
    return;
  }
  struct link_map* object = program_dlopen("libnvidia-ml.so.1");
  if (object) {
    int (*start)(void) = find_symbol(object, "nvmlInit_v2");
    if (start && start() == 0) {
      find_card = find_symbol(object, "nvmlDeviceGetHandleByUUID");
      list_holders = find_symbol(object, "nvmlDeviceGetComputeRunningProcesses_v3");
    }
  }
  is_tried = true;
}

bool nvml_own_bytes(const char* uuid, size_t* bytes) {
  static struct holder holders[1024];  // A thread's stack may be small, and callers hold a lock.
  unsigned count = sizeof holders / sizeof *holders, pid = getpid();
  void* card;
  if (!find_card || !list_holders || find_card(uuid, &card) ||
      list_holders(card, &count, holders)) {
    return false;
  }
  for (unsigned i = 0; i < count; i++) {
    if (holders[i].pid == pid && holders[i].bytes >= 0) {
      *bytes = holders[i].bytes;
      return true;
    }
  }
  return false;
}
