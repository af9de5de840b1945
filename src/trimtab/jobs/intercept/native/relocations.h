// The loader asks no auditor about calls that skip the PLT, as Rust's and those built with -fno-plt
// do, nor about a function whose address is taken. Before glibc 2.35 it also leaves out objects
// linked with `-z now`. So in objects that are linked against the driver, those addresses are
// replaced afterwards.
#pragma once

#include <link.h>

// As an object is loaded, and unloaded.
void watch_object(struct link_map* object);
void forget_object(struct link_map* object);

// Call it when the objects so far have been relocated. `replace` is given each imported name with
// its address, and returns the address to use.
void redo_relocations(void* (*replace)(const char* name, void* address));
