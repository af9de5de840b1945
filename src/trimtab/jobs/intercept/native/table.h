// A hash table of what the process has on the cards, by address or handle. All zeros is empty.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct entry {
  uint64_t key;  // never 0
  size_t bytes;
  struct card* card;
  union {
    void* context;        // of a plain allocation
    uint64_t references;  // to a handle, its mappings included
    uint64_t handle;      // of a mapping
  };
};

struct table {
  struct entry* entries;
  size_t capacity, count;
};

// Adds or replaces. False if the host has no memory for it.
bool table_put(struct table* table, struct entry entry);
// Both give null if there is none. The pointer is good until the table changes.
struct entry* table_find(struct table* table, uint64_t key);
// The first at or after `*place`, which it moves there. Removing it may put another in its place.
struct entry* table_next(struct table* table, size_t* place);
void table_remove(struct table* table, struct entry* entry);
