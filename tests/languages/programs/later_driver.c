// A driver for a CUDA 99, in which cuMemAlloc has other parameters. Like NVIDIA's, it may give
// addresses from cuGetProcAddress that are not those of its exported symbols.
#include <stdint.h>
#include <string.h>

int cuMemAlloc_v2(void** address, size_t bytes) {
  return 0;
}

static int known(void** address, size_t bytes) {
  return 1;
}

int cuMemAlloc_v9(int a, int b, int c) {
  return 100 * a + 10 * b + c;
}

int cuGetProcAddress(const char* name, void** function, int version, uint64_t flags) {
  void* allocator = version >= 99000 ? (void*)cuMemAlloc_v9 : (void*)known;
  *function = strcmp(name, "cuMemAlloc") == 0 ? allocator : NULL;
  return 0;
}
