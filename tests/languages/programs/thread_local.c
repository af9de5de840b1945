// With -DLIBRARY, a library with 100 KB of thread-local storage. Otherwise a program that uses it,
// directly with -DDIRECT, and prints its name and its arguments.
#include <stdio.h>
#include <sys/prctl.h>

extern __thread char storage[100000];
char* own_storage(void);

#ifdef LIBRARY
__thread char storage[100000];

char* own_storage(void) {
  return storage;
}
#else
int main(int argc, char** argv) {
#ifdef DIRECT
  char* name = storage;
#else
  char* name = own_storage();
#endif
  prctl(PR_GET_NAME, name);
  printf("%s", name);
  for (int i = 1; i < argc; i++) {
    printf(" [%s]", argv[i]);
  }
  return 0;
}
#endif
