#include "block.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cinttypes>
#include <cstdio>
#include <cstring>
#include <string>
#include <utility>

namespace sim {
namespace {

constexpr std::size_t kHeaderSize = 4096;
constexpr std::uint64_t kMagic = 0x316d697361647563;

struct Header {
  Block::Name name;
  std::uint64_t magic;
};

struct File {
  explicit File(int fd) : fd(fd) {}
  File(const File&) = delete;
  ~File() {
    if (fd >= 0) close(fd);
  }
  int fd;
};

struct Directory {
  Directory() {
    const char* chosen = std::getenv("CUDASIM_DIR");
    path = chosen && *chosen ? chosen : "/tmp/cudasim";
  }
  std::string path;
};

const std::string& directory() { return the<Directory>().path; }

std::string path_of(const Block::Name& name) {
  char leaf[96];
  std::snprintf(leaf, sizeof leaf, "/gpu%" PRId64 "-%" PRIu64 "-%016" PRIx64 ".block", name.gpu,
                name.cost, name.id);
  return directory() + leaf;
}

int open_file(const std::string& path, int flags = 0) {
  return open(path.c_str(), O_RDWR | O_CLOEXEC | O_NOFOLLOW | flags, 0666);
}

void check_system(bool succeeded, const char* action) {
  if (succeeded) return;
  std::fprintf(stderr, "cudasim: cannot %s in %s: %s\n", action, directory().c_str(),
               std::strerror(errno));
  throw kOperatingSystem;
}

void lock_file(int fd, int operation) {
  while (flock(fd, operation) != 0) check_system(errno == EINTR, "lock a file");
}

// The creator's mark: a second lock, independent of flock, that only its own mapping holds.
struct flock creator_lock() {
  struct flock lock = {};
  lock.l_type = F_WRLCK;
  return lock;
}

// A block is held before it gets its name, so this never takes one that is still being made.
bool delete_if_free(const std::string& path) {
  File file(open_file(path));
  if (file.fd < 0) return errno == ENOENT;
  if (flock(file.fd, LOCK_EX | LOCK_NB) != 0) return false;
  unlink(path.c_str());
  return true;
}

// The cost of the blocks on one GPU. Without `sweep` it is a cheap upper bound.
std::size_t used_bytes(int gpu, bool sweep) {
  DIR* listing = opendir(directory().c_str());
  if (!listing) return 0;
  std::size_t used = 0;
  while (const dirent* entry = readdir(listing)) {
    int its_gpu, end = 0;
    std::size_t cost;
    std::sscanf(entry->d_name, "gpu%d-%zu-%*x.block%n", &its_gpu, &cost, &end);
    if (end == 0) continue;
    if (sweep && delete_if_free(directory() + "/" + entry->d_name)) continue;
    if (its_gpu == gpu) used += cost;
  }
  closedir(listing);
  return used;
}

}  // namespace

std::size_t gpu_capacity() { return setting("CUDASIM_MEMORY_MIB", 16 << 10) * kMiB; }

void sweep_blocks() { used_bytes(0, true); }

std::size_t free_bytes(int gpu) {
  return gpu_capacity() - std::min(gpu_capacity(), used_bytes(gpu, true));
}

std::shared_ptr<Block> Block::create(int gpu, std::size_t size, std::size_t cost) {
  require(size <= gpu_capacity(), kOutOfMemory);
  require(used_bytes(gpu, false) + cost <= gpu_capacity() || cost <= free_bytes(gpu), kOutOfMemory);

  Header header = {{0, size, cost, gpu}, kMagic};
  check_system(getrandom(&header.name.id, sizeof header.name.id, 0) > 0, "name a block");
  // Every user shares the GPUs, whatever the umask.
  if (mkdir(directory().c_str(), 0777) == 0) chmod(directory().c_str(), 0777);
  const std::string path = path_of(header.name);
  const std::string draft = directory() + "/draft-" + std::to_string(header.name.id);
  File file(open_file(draft, O_CREAT | O_EXCL));
  check_system(file.fd >= 0, "create a file");
  lock_file(file.fd, LOCK_SH);
  check_system(rename(draft.c_str(), path.c_str()) == 0, "rename a file");

  struct flock mark = creator_lock();
  check_system(fchmod(file.fd, 0666) == 0 && fcntl(file.fd, F_OFD_SETLK, &mark) == 0 &&
                   ftruncate(file.fd, kHeaderSize + size) == 0 &&
                   pwrite(file.fd, &header, sizeof header, 0) == sizeof header,
               "prepare a file");
  return std::make_shared<Block>(header.name, file.fd);
}

std::shared_ptr<Block> Block::open(const Name& name) {
  File file(open_file(path_of(name)));
  check_system(file.fd >= 0 || errno != EMFILE, "open a file");
  if (file.fd < 0) return nullptr;
  lock_file(file.fd, LOCK_SH);
  struct flock mark = creator_lock();
  check_system(fcntl(file.fd, F_OFD_GETLK, &mark) == 0, "test a lock");
  return mark.l_type == F_UNLCK ? nullptr : std::make_shared<Block>(name, file.fd);
}

std::shared_ptr<Block> Block::import_fd(int fd) {
  Header header;
  if (pread(fd, &header, sizeof header, 0) != sizeof header || header.magic != kMagic)
    return nullptr;
  return std::make_shared<Block>(header.name, fd);
}

Block::Block(const Name& name, int fd)
    : name_(name),
      mapping_(mmap(nullptr, kHeaderSize + name.size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0)) {
  require(mapping_ != MAP_FAILED, kOutOfMemory);
  // A forked child must not keep the locks.
  madvise(mapping_, kHeaderSize + name.size, MADV_DONTFORK);
}

Block::~Block() {
  munmap(mapping_, kHeaderSize + name_.size);
  delete_if_free(path_of(name_));
}

int Block::export_fd() const {
  File file(open_file(path_of(name_)));
  check_system(file.fd >= 0, "open a file");
  lock_file(file.fd, LOCK_SH);
  return std::exchange(file.fd, -1);
}

char* Block::data() const { return static_cast<char*>(mapping_) + kHeaderSize; }

}  // namespace sim
