#include "tls.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/stat.h>
#include <unistd.h>

#include "symbols.h"

#define VARIABLE "GLIBC_TUNABLES"
#define TUNABLE "glibc.rtld.optional_static_tls="
#define OWN_FILE "/proc/self/exe"
// The tunable's default. About a kilobyte more is spare whatever its value.
enum { USUAL_ROOM = 512 };

// An executable reaches a library's thread-local variables only in static storage.
static bool shares_tls(const struct link_map* program, const struct link_map* library) {
  const ElfW(Rela)* table = dynamic_address(program, DT_RELA);
  const ElfW(Sym)* symbols = dynamic_address(program, DT_SYMTAB);
  const char* names = dynamic_address(program, DT_STRTAB);
  const ElfW(Dyn) *size = dynamic_entry(program, DT_RELASZ),
                  *unnamed = dynamic_entry(program, DT_RELACOUNT);
  size_t count = size ? size->d_un.d_val / sizeof *table : 0;
  for (size_t i = unnamed ? unnamed->d_un.d_val : 0; i < count; i++) {
    const ElfW(Sym)* symbol = &symbols[ELF64_R_SYM(table[i].r_info)];
    if (ELF64_ST_TYPE(symbol->st_info) == STT_TLS &&
        find_definition(library, names + symbol->st_name, STT_TLS)) {
      return true;
    }
  }
  return false;
}

// From the file, since a link map does not say where its headers are.
static size_t tls_bytes(const char* path) {
  ElfW(Ehdr) head;
  ElfW(Phdr) part;
  size_t bytes = 0;
  int file = open(path, O_RDONLY | O_CLOEXEC);
  for (int i = pread(file, &head, sizeof head, 0) == sizeof head ? head.e_phnum : 0; i-- > 0;) {
    if (pread(file, &part, sizeof part, head.e_phoff + i * sizeof part) == sizeof part &&
        part.p_type == PT_TLS) {
      bytes = part.p_memsz + part.p_align;
    }
  }
  close(file);
  return bytes;
}

// The last setting counts.
static size_t room(const char* tunables) {
  size_t bytes = USUAL_ROOM;
  while ((tunables = strstr(tunables, TUNABLE))) {
    bytes = strtoul(tunables += strlen(TUNABLE), NULL, 0);
  }
  return bytes;
}

// By the name that it was started under, unless that is a script's.
static const char* own_path(void) {
  const char* given = (const char*)getauxval(AT_EXECFN);
  struct stat a, b;
  bool is_same = given && !stat(given, &a) && !stat(OWN_FILE, &b) && a.st_dev == b.st_dev &&
                 a.st_ino == b.st_ino;
  return is_same ? given : realpath(OWN_FILE, NULL) ?: OWN_FILE;
}

// There is one thread so far, so malloc is safe. If it returns, the loader reports the lack.
static void start_again(const char* tunables, size_t bytes) {
  FILE* file = fopen("/proc/self/cmdline", "re");
  if (!file) {
    return;
  }
  char **words = NULL, *setting;
  for (size_t count = 0; (words = realloc(words, (count + 1) * sizeof *words)); count++) {
    words[count] = NULL;
    if (getdelim(&words[count], &(size_t){0}, 0, file) < 0) {
      words[count] = NULL;
      break;
    }
  }
  fclose(file);
  if (words &&
      asprintf(&setting, "%s%s" TUNABLE "%zu", tunables, *tunables ? ":" : "", bytes) > 0 &&
      setenv(VARIABLE, setting, true) == 0) {
    execv(own_path(), words);
  }
}

void make_room_for_tls(const struct link_map* program, const struct link_map* library) {
  static size_t needed;
  const ElfW(Dyn)* flags = dynamic_entry(library, DT_FLAGS);
  if (is_named(library->l_name, "libc.so.6") ||  // glibc allows for its own
      !((flags && flags->d_un.d_val & DF_STATIC_TLS) || shares_tls(program, library))) {
    return;
  }
  needed += tls_bytes(library->l_name);
  const char* tunables = getenv(VARIABLE) ?: "";
  if (needed > room(tunables) + USUAL_ROOM) {
    start_again(tunables, needed + USUAL_ROOM);
  }
}
