// With any auditor, glibc sizes static thread-local storage before it has seen the program's
// libraries (its bug 31991). A program whose libraries need more than the little that is spare, as
// jemalloc and the sanitizers do, then cannot start. Asking for plenty in every process would take
// it from each thread's stack. So only such a program is started again, with what it needs.
#pragma once

#include <link.h>

// Call it as each of the program's first libraries is loaded, before any of their code has run.
// It does not return if the program has to start again.
void make_room_for_tls(const struct link_map* program, const struct link_map* library);
