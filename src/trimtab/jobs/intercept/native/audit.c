// The entry points for the dynamic loader, and the ways in which a program is given a hook.
//
// LD_PRELOAD would miss most programs: they get the driver's functions from dlsym or from
// cuGetProcAddress. An auditor, described in rtld-audit(7), is asked about dlsym too. A function
// that has no hook is bound straight to the driver, so calling it costs nothing more.
//
// An auditor has a namespace and a copy of libc of its own. That copy hears of neither forks nor
// new threads, so nothing here uses its malloc or its fork handlers.
#include <string.h>

#include "driver.h"
#include "relocations.h"
#include "symbols.h"
#include "tls.h"

#define EXPORTED __attribute__((visibility("default")))

struct driver real;
static struct link_map *program, *driver;
// The program's first libraries are all loaded; and their constructors have run too.
static bool has_loaded, has_started;

#define ROW(symbol, name, since, stream, parameters) \
  {#symbol, #name, since, stream##_STREAM, hook_##symbol, (void**)&real.symbol},
static const struct hook {
  const char *symbol, *name;
  int since, stream;
  void *replacement, **original;
} hooks[] = {HOOKED(ROW){0}};

// For an exported symbol. Later versions have other names, and so pass through.
static void* exported_replacement(const char* symbol, void* function) {
  for (const struct hook* hook = hooks; function && hook->symbol; hook++) {
    if (function == *hook->original && strcmp(hook->symbol, symbol) == 0) {
      return hook->replacement;
    }
  }
  return function;
}

EXPORTED unsigned la_version(unsigned version) {
  return version;  // The versions differ only in entry points that are not used here.
}

EXPORTED unsigned la_objopen(struct link_map* object, Lmid_t space, uintptr_t* cookie) {
  *cookie = (uintptr_t)object;
  if (space == LM_ID_BASE) {
    note_library(object);
    if (!program) {
      program = object;
    } else if (!has_loaded) {
      make_room_for_tls(program, object);
    }
  }
  if (driver || !is_named(object->l_name, DRIVER_NAME)) {
    watch_object(object);
    return LA_FLG_BINDFROM;
  }
  driver = object;
  for (const struct hook* hook = hooks; hook->symbol; hook++) {
    *hook->original = find_symbol(driver, hook->symbol);
  }
#define FIND(symbol, parameters) real.symbol = find_symbol(driver, #symbol);
  CALLED(FIND)
  return LA_FLG_BINDTO;
}

EXPORTED void la_activity(uintptr_t* cookie, unsigned kind) {
  has_loaded |= program && kind == LA_ACT_CONSISTENT;
}

// A program may try one driver, unload it, and load another.
EXPORTED unsigned la_objclose(uintptr_t* cookie) {
  forget_object((struct link_map*)*cookie);
  if (*cookie == (uintptr_t)driver) {
    driver = NULL;
  }
  return 0;
}

// Just before `main`.
EXPORTED void la_preinit(uintptr_t* cookie) {
  redo_relocations(exported_replacement);
  has_started = true;
}

EXPORTED uintptr_t la_symbind64(Elf64_Sym* symbol, unsigned index, uintptr_t* from, uintptr_t* to,
                                unsigned* flags, const char* name) {
  if (has_started && *flags & LA_SYMB_DLSYM) {  // The first use of whatever dlopen has loaded
    redo_relocations(exported_replacement);
  }
  bool is_for_driver = *to == (uintptr_t)driver && *from != *to;
  return is_for_driver ? (uintptr_t)exported_replacement(name, (void*)symbol->st_value)
                       : symbol->st_value;
}

// A later CUDA may give a name other parameters. So a function is replaced only if the driver
// gives the same one for the version that the hook was written for.
static void* replacement_for(const char* name, void* function) {
  for (const struct hook* hook = hooks; function && hook->symbol; hook++) {
    if (*hook->original && strcmp(hook->name, name) == 0) {
      void* known = NULL;
      real.cuGetProcAddress(name, &known, hook->since, hook->stream);
      if (function == known || function == *hook->original) {
        return hook->replacement;
      }
    }
  }
  return function;
}

CUresult hook_cuGetProcAddress(const char* name, void** function, int version, uint64_t flags) {
  CUresult error = real.cuGetProcAddress(name, function, version, flags);
  if (!error) {
    *function = replacement_for(name, *function);
  }
  return error;
}

CUresult hook_cuGetProcAddress_v2(const char* name, void** function, int version, uint64_t flags,
                                  int* found) {
  CUresult error = real.cuGetProcAddress_v2(name, function, version, flags, found);
  if (!error) {
    *function = replacement_for(name, *function);
  }
  return error;
}
