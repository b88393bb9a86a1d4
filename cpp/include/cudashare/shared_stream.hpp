// One ordered stream for many processes. Include cudashare.hpp, and not this.
#pragma once

#include "value.hpp"

namespace cudashare {

// A turn on a SharedStream. Until it ends, its stream is torch's current one on this thread.
class [[nodiscard]] Block {
 public:
  explicit Block(cudashare_block* raw)
      : raw_(raw, [](cudashare_block* block) { cudashare_block_leave(block); }) {}

  // A cudaStream_t for other libraries. It is null on the CPU.
  void* stream() const { return cudashare_block_stream(raw_.get()); }

  // Ends the block, and throws what its destructor would not.
  void leave() {
    if (raw_) throw_if_failed(cudashare_block_leave(raw_.release()));
  }

 private:
  detail::Owned<cudashare_block> raw_;
};

class SharedStream {
 public:
  SharedStream(const std::string& name, c10::Device device)
      : raw_(detail::call<cudashare_shared_stream*>(cudashare_shared_stream_join,
                                                    detail::text(name), detail::device(device)),
             cudashare_shared_stream_free) {}

  // The block's work follows every earlier block of any process, and this process's earlier work.
  Block enter(double timeout = kForever) {
    return Block(detail::call<cudashare_block*>(cudashare_shared_stream_enter, raw_.get(),
                                                CUDASHARE_TORCH_STREAM, timeout));
  }

  // Waits until every block so far, in every process, has finished.
  void synchronize(double timeout = kForever) {
    throw_if_failed(cudashare_shared_stream_synchronize(raw_.get(), timeout));
  }

 private:
  detail::Owned<cudashare_shared_stream> raw_;
};

}  // namespace cudashare
