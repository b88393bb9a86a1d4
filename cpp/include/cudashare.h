/* The C ABI of libcudashare. Functions are only ever added. */
#ifndef CUDASHARE_H
#define CUDASHARE_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define CUDASHARE_ABI_VERSION 1

/* The loaded library's CUDASHARE_ABI_VERSION. */
uint32_t cudashare_abi_version(void);

/* The message of this thread's last failure, starting with the error's class. It is valid until
 * this thread's next call. */
const char* cudashare_last_error(void);

/* Registers the cudashare:: operators with the libtorch that this process has loaded. Call it
 * before loading a model that uses them. Returns 0 on success; a second call changes nothing. */
int cudashare_load_ops(void);

#ifdef __cplusplus
}
#endif

#endif
