/* A plain CUDA program on a stream of its own, which obeys the orders of test_native.py. */
#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cudashare.h"

#define SIZE 4096

static const int64_t kShape[] = {SIZE};
static const cudashare_layout kRow = {"uint8", 1, kShape, NULL};
static cudashare_value* values[256];
static CUstream own, current;
static cudashare_reader* reader;
static cudashare_writer* writer;
static cudashare_shared_stream* shared;
static cudashare_block* block;

static void check(int status) {
  if (status == 0) return;
  fprintf(stderr, "status %d: %s\n", status, cudashare_last_error());
  exit(1);
}

static CUdeviceptr address(const cudashare_value* value) {
  cudashare_tensor tensor;
  check(cudashare_as_tensor(value, &tensor));
  return (CUdeviceptr)tensor.data;
}

static void free_memory(void* pointer) { cuMemFree((CUdeviceptr)pointer); }

static void obey(const char* order, cudashare_value** value, const char* word) {
#define IS(name) (strcmp(order, name) == 0)
  if (IS("make") || IS("open") || IS("recv") || IS("drop")) {
    cudashare_free(*value);
    *value = NULL;
  }
  if (IS("make")) {
    CUdeviceptr pointer;
    check(cuMemAlloc(&pointer, SIZE));
    check(cuMemsetD8Async(pointer, atoi(word), SIZE, current));
    check(
        cudashare_wrap_device((void*)pointer, &kRow, free_memory, (void*)pointer, current, value));
  } else if (IS("open")) {
    check(cudashare_open(word, 10, current, value));
  } else if (IS("strict") || IS("tocpu")) {
    cudashare_open_options options = CUDASHARE_OPEN_DEFAULTS;
    if (IS("strict")) options.copy = CUDASHARE_COPY_NEVER;
    if (IS("tocpu")) options.device = CUDASHARE_CPU;
    const int status = cudashare_open_with(word, &options, current, value);
    cudashare_tensor tensor;
    if (status == CUDASHARE_NOT_SHAREABLE) {
      printf("refused");
      return;
    }
    check(status || cudashare_as_tensor(*value, &tensor));
    if (tensor.device == CUDASHARE_CPU) printf("cpu");
  } else if (IS("info")) {
    cudashare_info it = CUDASHARE_INFO_DEFAULTS;
    check(cudashare_info_of(*value, &it));
    printf("%d|%s|%s|%s|%d", it.copied, it.reason, it.route, it.name, (int)it.version);
  } else if (IS("recv")) {
    cudashare_frame* frame;
    if (!reader) check(cudashare_reader_open(&word, 1, NULL, &reader));
    check(cudashare_reader_recv(reader, 10, current, &frame));
    check(cudashare_clone(frame->data, value));
    cudashare_frame_free(frame);
  } else if (IS("share")) {
    char token[CUDASHARE_TOKEN_SIZE];
    check(cudashare_share(*value, NULL, current, token));
    printf("%s", token);
  } else if (IS("send")) {
    if (!writer) check(cudashare_writer_open(word, 4, CUDASHARE_ANY_DEVICE, &writer));
    check(cudashare_writer_send(writer, *value, NULL, current, NULL));
  } else if (IS("peek")) {
    unsigned char byte;
    check(cuMemcpyDtoHAsync(&byte, address(*value), 1, current));
    check(cuStreamSynchronize(current));
    printf("%d", byte);
  } else if (IS("copy")) {
    check(cuMemcpyDtoDAsync(address(*value), address(values[(int)*word]), SIZE, current));
  } else if (IS("enter")) {
    if (!shared) check(cudashare_shared_stream_join(word, 0, &shared));
    check(cudashare_shared_stream_enter(shared, own, 10, &block));
    current = cudashare_block_stream(block);
  } else if (IS("leave")) {
    check(cudashare_block_leave(block));
    current = own;
  } else if (IS("release")) {
    printf("%d", cudashare_release_stream(own, atof(word)));
  } else if (!IS("drop")) {
    exit(2);
  }
}

int main(void) {
  CUcontext context;
  check(cuInit(0));
  check(cuDevicePrimaryCtxRetain(&context, 0));
  check(cuCtxSetCurrent(context));
  check(cuStreamCreate(&own, CU_STREAM_NON_BLOCKING));
  current = own;
  char order[16], name, word[CUDASHARE_TOKEN_SIZE];
  while (scanf("%15s %c %512s", order, &name, word) == 3) {
    obey(order, &values[(int)name], word);
    printf("\n");
    fflush(stdout);
  }
  for (int index = 0; index < 256; ++index) cudashare_free(values[index]);
  cudashare_reader_free(reader);
  cudashare_writer_free(writer);
  cudashare_shared_stream_free(shared);
  check(cudashare_release_stream(own, 10));
  return cuStreamDestroy(own);
}
