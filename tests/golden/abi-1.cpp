// The types and constants of cudashare.h in release 0.1.0. surface.txt has its functions.
// It is C++ so that field types and defaults can be asserted.
#include <cudashare.h>

#include <limits>
#include <type_traits>

#define FIELD(type, name, Field, offset) \
  static_assert(std::is_same_v<decltype(type::name), Field> && offsetof(type, name) == offset)
#define VALUE(type, name, value) \
  static_assert(std::is_same_v<decltype(name), type> && name == value)

constexpr double kInfinity = std::numeric_limits<double>::infinity();

VALUE(int, CUDASHARE_ABI_VERSION, 1);
static_assert(CUDASHARE_ABI_REVISION >= 1);
VALUE(double, CUDASHARE_FOREVER, kInfinity);
VALUE(int, CUDASHARE_TOKEN_SIZE, 513);
VALUE(int, CUDASHARE_CPU, -1);
VALUE(int, CUDASHARE_ANY_DEVICE, -2);
VALUE(int, CUDASHARE_UNLIMITED, -1);
VALUE(int64_t, CUDASHARE_NOW, INT64_MIN);
static_assert(std::is_same_v<decltype(CUDASHARE_TORCH_STREAM), void*>);

VALUE(cudashare_status, CUDASHARE_OK, 0);
VALUE(cudashare_status, CUDASHARE_UNSUPPORTED, 1);
VALUE(cudashare_status, CUDASHARE_BAD_TOKEN, 2);
VALUE(cudashare_status, CUDASHARE_NOT_FOUND, 3);
VALUE(cudashare_status, CUDASHARE_NOT_SHAREABLE, 4);
VALUE(cudashare_status, CUDASHARE_NAME_TAKEN, 5);
VALUE(cudashare_status, CUDASHARE_TIMEOUT, 6);
VALUE(cudashare_status, CUDASHARE_CLOSED, 7);
VALUE(cudashare_status, CUDASHARE_PEER_DIED, 8);
VALUE(cudashare_status, CUDASHARE_TOO_MANY_HELD, 9);
VALUE(cudashare_status, CUDASHARE_PROTOCOL, 10);
VALUE(cudashare_status, CUDASHARE_CUDA, 11);
VALUE(cudashare_status, CUDASHARE_INVALID_ARGUMENT, 12);
VALUE(cudashare_status, CUDASHARE_RESOURCE, 13);
VALUE(cudashare_status, CUDASHARE_INTERRUPTED, 14);
VALUE(cudashare_status, CUDASHARE_BUG, 15);

VALUE(cudashare_kind, CUDASHARE_NONE, 0);
VALUE(cudashare_kind, CUDASHARE_TENSOR, 1);
VALUE(cudashare_kind, CUDASHARE_BOOL, 2);
VALUE(cudashare_kind, CUDASHARE_INT, 3);
VALUE(cudashare_kind, CUDASHARE_BIG_INT, 4);
VALUE(cudashare_kind, CUDASHARE_FLOAT, 5);
VALUE(cudashare_kind, CUDASHARE_STR, 6);
VALUE(cudashare_kind, CUDASHARE_BYTES, 7);
VALUE(cudashare_kind, CUDASHARE_LIST, 8);
VALUE(cudashare_kind, CUDASHARE_TUPLE, 9);
VALUE(cudashare_kind, CUDASHARE_DICT, 10);

VALUE(cudashare_mode, CUDASHARE_ALL, 0);
VALUE(cudashare_mode, CUDASHARE_QUEUE, 1);
VALUE(cudashare_mode, CUDASHARE_LATEST, 2);

static_assert(CUDASHARE_READONLY == 1);
static_assert(CUDASHARE_CONJUGATE == 2);
static_assert(CUDASHARE_NEGATIVE == 4);
static_assert(CUDASHARE_COPY_IF_NEEDED == -1);
static_assert(CUDASHARE_COPY_NEVER == 0);
static_assert(CUDASHARE_COPY_ALWAYS == 1);

static_assert(std::is_same_v<cudashare_deleter, void (*)(void*)>);

// The caller allocates these two and passes no size, so they cannot grow.
static_assert(sizeof(cudashare_layout) == 32);
FIELD(cudashare_layout, dtype, const char*, 0);
FIELD(cudashare_layout, dimensions, size_t, 8);
FIELD(cudashare_layout, shape, const int64_t*, 16);
FIELD(cudashare_layout, strides, const int64_t*, 24);

static_assert(sizeof(cudashare_tensor) == 48);
FIELD(cudashare_tensor, data, void*, 0);
FIELD(cudashare_tensor, layout, cudashare_layout, 8);
FIELD(cudashare_tensor, device, int32_t, 40);
FIELD(cudashare_tensor, flags, uint32_t, 44);

FIELD(cudashare_frame, data, const cudashare_value*, 0);
FIELD(cudashare_frame, meta, const cudashare_value*, 8);
FIELD(cudashare_frame, source, const char*, 16);
FIELD(cudashare_frame, seq, uint64_t, 24);
FIELD(cudashare_frame, timestamp_ns, int64_t, 32);
FIELD(cudashare_frame, dropped, uint64_t, 40);
FIELD(cudashare_frame, epoch, uint64_t, 48);

FIELD(cudashare_share_options, size, size_t, 0);
FIELD(cudashare_share_options, readers, int64_t, 8);
FIELD(cudashare_share_options, ttl, double, 16);
FIELD(cudashare_share_options, copy, int32_t, 24);
FIELD(cudashare_share_options, readonly, bool, 28);
constexpr cudashare_share_options kShare = CUDASHARE_SHARE_DEFAULTS;
static_assert(kShare.size == sizeof kShare && kShare.readers == 1 && kShare.ttl == 300);
static_assert(kShare.copy == -1 && !kShare.readonly);

FIELD(cudashare_send_options, size, size_t, 0);
FIELD(cudashare_send_options, meta, const cudashare_value*, 8);
FIELD(cudashare_send_options, timestamp_ns, int64_t, 16);
FIELD(cudashare_send_options, timeout, double, 24);
constexpr cudashare_send_options kSend = CUDASHARE_SEND_DEFAULTS;
static_assert(kSend.size == sizeof kSend && kSend.meta == nullptr);
static_assert(kSend.timestamp_ns == INT64_MIN && kSend.timeout == kInfinity);

FIELD(cudashare_reader_options, size, size_t, 0);
FIELD(cudashare_reader_options, mode, int32_t, 8);
FIELD(cudashare_reader_options, device, int32_t, 12);
FIELD(cudashare_reader_options, timeout, double, 16);
FIELD(cudashare_reader_options, spin, double, 24);
FIELD(cudashare_reader_options, host_wait, bool, 32);
FIELD(cudashare_reader_options, reconnect, bool, 33);
constexpr cudashare_reader_options kReader = CUDASHARE_READER_DEFAULTS;
static_assert(kReader.size == sizeof kReader && kReader.mode == 0 && kReader.device == -2);
static_assert(kReader.timeout == 10 && kReader.spin == 50e-6);
static_assert(!kReader.host_wait && !kReader.reconnect);

// A cast to a pointer is no constant expression.
int main() { return reinterpret_cast<intptr_t>(CUDASHARE_TORCH_STREAM) != -1; }
