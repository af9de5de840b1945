// Pinned host memory: ordinary memory, remembered so that copies can tell it from pageable memory.
#pragma once

#include <c10/core/Allocator.h>

#include "races.h"

namespace emulator {

c10::Allocator* pinned_allocator();

// These take the StateLock.
bool is_pinned(const void* address);
void empty_pinned_cache();
Status register_host_memory(char* address, size_t size);
Status unregister_host_memory(char* address);

// Checks a use of pinned bytes against the others. `access.region` counts from `address`. Call it
// under the StateLock.
void access_pinned(const char* address, Access access);

}  // namespace emulator
