// The structs that revision 3 added to cudashare.h. surface-3.txt has its functions.
#include <cudashare.h>

#include <type_traits>

#define AT(type, name, Field, offset) \
  static_assert(offsetof(type, name) == offset && std::is_same_v<decltype(type::name), Field>)

static_assert(CUDASHARE_ABI_REVISION >= 3);

AT(cudashare_open_options, size, size_t, 0);
AT(cudashare_open_options, timeout, double, 8);
AT(cudashare_open_options, copy, int32_t, 16);
AT(cudashare_open_options, device, int32_t, 20);
constexpr cudashare_open_options kOpen = CUDASHARE_OPEN_DEFAULTS;
static_assert(kOpen.size == sizeof kOpen && kOpen.timeout == 10);
static_assert(kOpen.copy == -1 && kOpen.device == -2);

AT(cudashare_info, size, size_t, 0);
AT(cudashare_info, version, uint64_t, 8);
AT(cudashare_info, copied, bool, 16);
AT(cudashare_info, reason, char[32], 17);
AT(cudashare_info, route, char[32], 49);
AT(cudashare_info, name, char[256], 81);
constexpr cudashare_info kInfo = CUDASHARE_INFO_DEFAULTS;
static_assert(kInfo.size == sizeof kInfo);
