// Linked against the driver. It asks for 40 MiB, by a call and through a table of addresses, and
// prints the two errors and its context's flags.
#include <stdio.h>

int cuInit(unsigned), cuCtxCreate_v2(void**, unsigned, int), cuCtxGetFlags(unsigned*);
int cuMemAlloc_v2(void**, size_t), cuMemAllocAsync(void**, size_t, void*);

static int (*volatile table[])(void**, size_t, void*) = {cuMemAllocAsync};

int main(void) {
  void *context, *memory;
  unsigned flags;
  if (cuInit(0) || cuCtxCreate_v2(&context, 0, 0) || cuCtxGetFlags(&flags)) {
    return 1;
  }
  int direct = cuMemAlloc_v2(&memory, 40 << 20);
  printf("%d %d %u\n", direct, table[0](&memory, 40 << 20, NULL), flags);
  return 0;
}
