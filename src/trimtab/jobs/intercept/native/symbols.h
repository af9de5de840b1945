// Reaches into the program's namespace.
#pragma once

#include <link.h>
#include <stdbool.h>

#define DRIVER_NAME "libcuda.so"

// Whether the last part of a path starts so.
bool is_named(const char* path, const char* prefix);

// An entry of the object's dynamic section, and the table that it points to. Null if there is none.
const ElfW(Dyn) * dynamic_entry(const struct link_map* object, ElfW(Sxword) tag);
const void* dynamic_address(const struct link_map* object, ElfW(Sxword) tag);

// `type` is one such as STT_FUNC. Null if `object` defines no such thing.
const ElfW(Sym) * find_definition(const struct link_map* object, const char* name, int type);
// The address of a function that `object` defines, or null. Unlike dlsym, it works while the
// object is still being loaded, and never gives a hook.
void* find_symbol(const struct link_map* object, const char* name);

// Notes the program's libc, and its libdl, which is apart before glibc 2.34.
void note_library(struct link_map* object);
// Loads a library for the program, with the program's own libc. Null if it cannot.
struct link_map* program_dlopen(const char* name);
// A variable of the environment as it is now. The auditor's libc knows only how it began.
const char* program_getenv(const char* name);
