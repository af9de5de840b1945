#include "relocations.h"

#include <stdatomic.h>
#include <stdint.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/mman.h>

#include "symbols.h"

enum { MOST_WATCHED = 256 };
static struct link_map* _Atomic watched[MOST_WATCHED];
static atomic_bool has_watched;

static void exchange(struct link_map* from, struct link_map* to) {
  for (int i = 0; i < MOST_WATCHED; i++) {
    if (atomic_compare_exchange_strong(&watched[i], &(struct link_map*){from}, to)) {
      return;
    }
  }
}

void watch_object(struct link_map* object) {
  const char* names = dynamic_address(object, DT_STRTAB);
  for (const ElfW(Dyn)* entry = object->l_ld; names && entry->d_tag != DT_NULL; entry++) {
    if (entry->d_tag == DT_NEEDED && is_named(names + entry->d_un.d_val, DRIVER_NAME)) {
      exchange(NULL, object);
      has_watched = true;
      return;
    }
  }
}

void forget_object(struct link_map* object) {
  if (has_watched) {
    exchange(object, NULL);
  }
}

// Whether the loader has made the page read-only after relocating it.
static bool is_sealed(const struct link_map* object, uintptr_t page, size_t page_size) {
  const ElfW(Ehdr)* file = (const ElfW(Ehdr)*)object->l_addr;  // null for a fixed executable
  const ElfW(Phdr)* parts =
      (const void*)(file ? object->l_addr + file->e_phoff : getauxval(AT_PHDR));
  for (size_t i = file ? file->e_phnum : getauxval(AT_PHNUM); i-- > 0;) {
    uintptr_t start = object->l_addr + parts[i].p_vaddr, end = start + parts[i].p_memsz;
    if (parts[i].p_type == PT_GNU_RELRO && page >= (start & -page_size) &&
        page < (end & -page_size)) {
      return true;
    }
  }
  return false;
}

static void overwrite(const struct link_map* object, void** place, void* address) {
  size_t page_size = getauxval(AT_PAGESZ);
  void* page = (void*)((uintptr_t)place & -page_size);
  if (mprotect(page, page_size, PROT_READ | PROT_WRITE) == 0) {
    *place = address;
    if (is_sealed(object, (uintptr_t)page, page_size)) {
      mprotect(page, page_size, PROT_READ);
    }
  }
}

static void redo_table(const struct link_map* object, int table_tag, int size_tag,
                       void* (*replace)(const char*, void*)) {
  const ElfW(Rela)* table = dynamic_address(object, table_tag);
  const ElfW(Sym)* symbols = dynamic_address(object, DT_SYMTAB);
  const char* names = dynamic_address(object, DT_STRTAB);
  const ElfW(Dyn)* size = dynamic_entry(object, size_tag);
  for (size_t i = size ? size->d_un.d_val / sizeof *table : 0; i-- > 0;) {
    const char* name = names + symbols[ELF64_R_SYM(table[i].r_info)].st_name;
    void **place = (void**)(object->l_addr + table[i].r_offset), *address;
    if (strncmp(name, "cu", 2) == 0 && (address = replace(name, *place)) != *place) {
      overwrite(object, place, address);
    }
  }
}

void redo_relocations(void* (*replace)(const char* name, void* address)) {
  for (int i = 0; has_watched && i < MOST_WATCHED; i++) {
    struct link_map* object = watched[i] ? atomic_exchange(&watched[i], NULL) : NULL;
    if (object && !dynamic_entry(object, DT_TEXTREL)) {  // whose addresses lie among its code
      redo_table(object, DT_RELA, DT_RELASZ, replace);
      redo_table(object, DT_JMPREL, DT_PLTRELSZ, replace);
    }
  }
}
