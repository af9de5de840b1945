#include "symbols.h"

#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

static struct link_map *libc, *libdl;

bool is_named(const char* path, const char* prefix) {
  const char* slash = strrchr(path, '/');
  return strncmp(slash ? slash + 1 : path, prefix, strlen(prefix)) == 0;
}

const ElfW(Dyn) * dynamic_entry(const struct link_map* object, ElfW(Sxword) tag) {
  const ElfW(Dyn)* entry = object->l_ld;
  while (entry && entry->d_tag != tag && entry->d_tag != DT_NULL) {
    entry++;
  }
  return entry && entry->d_tag == tag ? entry : NULL;
}

const void* dynamic_address(const struct link_map* object, ElfW(Sxword) tag) {
  const ElfW(Dyn)* entry = dynamic_entry(object, tag);
  if (!entry) {
    return NULL;
  }
  // The loader has made it absolute, unless the dynamic section is read-only.
  ElfW(Addr) address = entry->d_un.d_ptr;
  return (const void*)(address < object->l_addr ? address + object->l_addr : address);
}

// ELF records it only in the hash tables.
static uint32_t symbol_count(const struct link_map* object) {
  const uint32_t *classic = dynamic_address(object, DT_HASH),
                 *gnu = dynamic_address(object, DT_GNU_HASH);
  if (classic || !gnu) {
    return classic ? classic[1] : 0;
  }
  uint32_t bucket_count = gnu[0], first = gnu[1], last = 0;
  const uint32_t* buckets = (const uint32_t*)((const ElfW(Addr)*)(gnu + 4) + gnu[2]);
  for (uint32_t i = 0; i < bucket_count; i++) {
    last = buckets[i] > last ? buckets[i] : last;
  }
  while (last && !(buckets[bucket_count + last - first] & 1)) {  // The low bit ends a chain.
    last++;
  }
  return last + 1;
}

const ElfW(Sym) * find_definition(const struct link_map* object, const char* name, int type) {
  const ElfW(Sym)* symbols = dynamic_address(object, DT_SYMTAB);
  const char* names = dynamic_address(object, DT_STRTAB);
  for (uint32_t i = symbol_count(object); i-- > 0;) {
    const ElfW(Sym)* symbol = &symbols[i];
    if (symbol->st_shndx != SHN_UNDEF && ELF64_ST_TYPE(symbol->st_info) == type &&
        strcmp(names + symbol->st_name, name) == 0) {
      return symbol;
    }
  }
  return NULL;
}

void* find_symbol(const struct link_map* object, const char* name) {
  const ElfW(Sym)* symbol = find_definition(object, name, STT_FUNC);
  return symbol ? (void*)(object->l_addr + symbol->st_value) : NULL;
}

void note_library(struct link_map* object) {
  libc = is_named(object->l_name, "libc.so.6") ? object : libc;
  libdl = is_named(object->l_name, "libdl.so.2") ? object : libdl;
}

static void* program_function(const char* name) {
  void* function = libc ? find_symbol(libc, name) : NULL;
  return function || !libdl ? function : find_symbol(libdl, name);
}

struct link_map* program_dlopen(const char* name) {
  // dlopen would choose its caller's namespace. In glibc, a handle is a link map.
  void* (*theirs)(Lmid_t, const char*, int) = program_function("dlmopen");
  return theirs ? theirs(LM_ID_BASE, name, RTLD_LAZY) : NULL;
}

const char* program_getenv(const char* name) {
  static char* (*_Atomic theirs)(const char*);
  if (!theirs) {
    theirs = program_function("getenv");
  }
  return theirs ? theirs(name) : getenv(name);
}
