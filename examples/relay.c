/* A stage of a pipeline, in C with no torch: `relay FROM TO`.
 *
 * It publishes what is published as FROM under the name TO, with no copy. Then it adds 1 to each
 * float32 frame of the channel FROM, and sends that on the channel TO, until FROM is closed.
 *
 * Build it with -I PACKAGE/include -L PACKAGE -lcudashare, or with the CMake package. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cudashare.h"

static void fail(const char* message) {
  fprintf(stderr, "%s\n", message);
  exit(1);
}

static void check(int status) {
  if (status != CUDASHARE_OK) fail(cudashare_last_error());
}

static void relay(const cudashare_frame* frame, cudashare_writer* writer) {
  cudashare_tensor in, out;
  check(cudashare_as_tensor(frame->data, &in));
  if (strcmp(in.layout.dtype, "float32") != 0 || in.layout.dimensions != 1) {
    fail("a frame is not a row of float32");
  }
  const cudashare_layout row = {"float32", 1, in.layout.shape, NULL};
  cudashare_loan* loan;
  check(cudashare_writer_loan(writer, &row, CUDASHARE_CPU, CUDASHARE_FOREVER, NULL, &loan));
  check(cudashare_as_tensor(cudashare_loan_slot(loan), &out));
  for (int64_t i = 0; i < row.shape[0]; ++i) {
    ((float*)out.data)[i] = ((const float*)in.data)[i * in.layout.strides[0]] + 1;
  }
  cudashare_send_options options = CUDASHARE_SEND_DEFAULTS;
  options.meta = frame->meta;
  options.timestamp_ns = frame->timestamp_ns;
  check(cudashare_loan_send(loan, &options, NULL));
}

int main(int count, char** arguments) {
  if (count != 3) fail("usage: relay FROM TO");
  const char *from = arguments[1], *to = arguments[2];

  cudashare_value* published;
  cudashare_tensor tensor;
  check(cudashare_open(from, 60, NULL, &published));
  check(cudashare_as_tensor(published, &tensor));
  check(cudashare_publish(to, published, NULL, NULL, NULL));
  cudashare_free(published);

  /* This program computes on the CPU. Frames come there, and go on to the published device. */
  cudashare_reader_options options = CUDASHARE_READER_DEFAULTS;
  options.device = CUDASHARE_CPU;
  cudashare_reader* reader;
  cudashare_writer* writer;
  check(cudashare_writer_open(to, 4, tensor.device, &writer));
  check(cudashare_writer_wait_for_readers(writer, 1, 60, NULL));
  check(cudashare_reader_open(&from, 1, &options, &reader));

  cudashare_frame* frame;
  int status;
  while ((status = cudashare_reader_recv(reader, CUDASHARE_FOREVER, NULL, &frame)) ==
         CUDASHARE_OK) {
    relay(frame, writer);
    cudashare_frame_free(frame);
  }
  if (status != CUDASHARE_CLOSED) check(status);
  cudashare_reader_free(reader);
  cudashare_writer_free(writer);
  return 0;
}
