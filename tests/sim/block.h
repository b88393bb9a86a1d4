// Physical memory, which all processes on the machine share and count together.
//
// A block is a sparse file in the simulator's directory. Whoever maps it, or has an fd of it, holds
// a shared flock, which the kernel drops with the last such mapping or fd, even after SIGKILL. So a
// file that nobody has locked is free memory, and any process may delete it.
#pragma once

#include <memory>

#include "call.h"

namespace sim {

class Block {
 public:
  // Names a block in any process. It is also the start of the file.
  struct Name {
    std::uint64_t id;
    std::uint64_t size;
    std::uint64_t cost;  // The bytes that it takes from its GPU.
    std::int64_t gpu;
  };

  static std::shared_ptr<Block> create(int gpu, std::size_t size, std::size_t cost);
  // Gives null once the block's creator has freed it or died.
  static std::shared_ptr<Block> open(const Name& name);
  // Gives null unless the fd came from `export_fd`.
  static std::shared_ptr<Block> import_fd(int fd);

  // Maps the block's open file.
  Block(const Name& name, int fd);
  Block(const Block&) = delete;
  ~Block();

  // Whether its creator has freed it or died.
  bool is_orphan() const { return !open(name_); }
  int export_fd() const;
  const Name& name() const { return name_; }
  char* data() const;

 private:
  Name name_;
  void* mapping_;
};

// The block itself or, on a driver that is set to be broken, fresh zeros in its place.
inline std::shared_ptr<Block> as_imported(std::shared_ptr<Block> block) {
  if (!setting("CUDASIM_IMPORT_ZEROS", 0)) return block;
  return Block::create(static_cast<int>(block->name().gpu), block->name().size, 0);
}

std::size_t gpu_capacity();
// Deletes the blocks that nobody holds, on every GPU.
void sweep_blocks();
std::size_t free_bytes(int gpu);

}  // namespace sim
