// Asynchronous copies to and from pinned memory that the host has not yet seen finish.
//
// The host's own reads and writes cannot be intercepted, so they are caught by their effects. The
// source of an upload is hashed, and must be unchanged when the copy lands. The destination of a
// download is filled with 0xFF (NaN, or -1), must still hold that, and only then gets its data.
#pragma once

#include "streams.h"

namespace emulator {

// These take the StateLock.
void start_upload(Step step, char* host, size_t size);
void start_download(Step step, char* host, const char* device, size_t size);

// Lands copies early because their memory is wanted. Uploads can share it with a reader.
void land_overlapping(const char* host, size_t size, bool uploads_too);
void land_covered(const Clock& clock);
// About how much real time land_covered will take.
Nanoseconds landing_time(const Clock& clock);

}  // namespace emulator
