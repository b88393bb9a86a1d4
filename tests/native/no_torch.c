/* Loads the library with no Python, no torch and no driver. */
#include <stdio.h>

#include "cudashare.h"

int main(void) {
  int status = cudashare_load_ops();
  printf("%d %d %s\n", cudashare_abi_version() == CUDASHARE_ABI_VERSION, status,
         cudashare_last_error());
  return 0;
}
