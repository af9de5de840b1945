#pragma once

#include "driver.h"

// A context's flags, with sleeping in place of CUDA's default way of waiting.
unsigned sleeping(unsigned flags);
void make_primary_sleep(CUdevice device);
