// Open addressing with linear probing.
#include "table.h"

#include <sys/mman.h>

static size_t home_of(const struct table* table, uint64_t key) {
  // The product's high bits, since addresses have many low zeros.
  return (key * 0x9e3779b97f4a7c15) >> (64 - __builtin_ctzl(table->capacity));
}

// The key's entry, or the vacant one that it would take.
static struct entry* probe(struct table* table, uint64_t key) {
  size_t place = home_of(table, key);
  while (table->entries[place].key && table->entries[place].key != key) {
    place = (place + 1) & (table->capacity - 1);
  }
  return &table->entries[place];
}

static bool grow(struct table* table) {
  struct table bigger = {.capacity = table->capacity ? 2 * table->capacity : 128};
  bigger.entries = mmap(NULL, bigger.capacity * sizeof(struct entry), PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (bigger.entries == MAP_FAILED) {
    return false;
  }
  struct entry* entry;
  for (size_t place = 0; (entry = table_next(table, &place)); place++) {
    table_put(&bigger, *entry);
  }
  if (table->entries) {
    munmap(table->entries, table->capacity * sizeof(struct entry));
  }
  *table = bigger;
  return true;
}

bool table_put(struct table* table, struct entry entry) {
  if (!entry.key || (2 * table->count >= table->capacity && !grow(table))) {
    return false;
  }
  struct entry* place = probe(table, entry.key);
  table->count += !place->key;
  *place = entry;
  return true;
}

struct entry* table_find(struct table* table, uint64_t key) {
  struct entry* entry = table->count ? probe(table, key) : NULL;
  return entry && entry->key ? entry : NULL;
}

struct entry* table_next(struct table* table, size_t* place) {
  while (*place < table->capacity && !table->entries[*place].key) {
    ++*place;
  }
  return *place < table->capacity ? &table->entries[*place] : NULL;
}

void table_remove(struct table* table, struct entry* entry) {
  size_t mask = table->capacity - 1, gap = entry - table->entries;
  // Later entries move into the gap if their probes would otherwise stop at it.
  for (size_t next = (gap + 1) & mask; table->entries[next].key; next = (next + 1) & mask) {
    if (((next - home_of(table, table->entries[next].key)) & mask) >= ((next - gap) & mask)) {
      table->entries[gap] = table->entries[next];
      gap = next;
    }
  }
  table->entries[gap].key = 0;
  table->count--;
}
