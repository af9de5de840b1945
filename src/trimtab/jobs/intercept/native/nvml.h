#pragma once

#include <stdbool.h>
#include <stddef.h>

// Loads NVML into the program. It takes the loader's lock, so hold no other.
void nvml_load(void);
// What NVML says that this process has on a card. False if it does not say, as in a container.
bool nvml_own_bytes(const char* uuid, size_t* bytes);
