// Copies and converts any number of tensors in one launch. `make kernel` turns it into moves.ptx.
//
// A block moves one tile of one row. `src/copy/tiles.rs` builds the table, and agrees with this
// file on `Row`, `Float` and `kTile`; `src/cuda/kernel.rs` agrees on `kThreads`.
//
// The simulator compiles this file as C++, and runs one thread after another. So threads never
// cooperate, and reach memory only by `load` and `store`. It needs no header.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

// Enumerators, since NVRTC would give each constant a global variable.
enum : u32 {
  kThreads = 256,
  kTile = 32 << 10,  // Bytes, on the side whose elements are wider.
  kDepth = 4,        // The loads that a thread has in flight.
};

#ifdef __CUDACC__
#define DEVICE __device__ __forceinline__
// Four blocks for each multiprocessor have 64 KiB in flight, which hides the memory's latency.
#define KERNEL extern "C" __global__ __launch_bounds__(kThreads, 4)
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

template <class T>
DEVICE T load(u64 address) {
  return *static_cast<const T*>(__cvta_global_to_generic(address));
}

template <class T>
DEVICE void store(u64 address, T value) {
  if constexpr (sizeof value == 16) {
    // Left to itself, the compiler stores some packs in four parts.
    uint4 words;
    memcpy(&words, &value, sizeof words);
    asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(words.x),
                 "r"(words.y), "r"(words.z), "r"(words.w)
                 : "memory");
  } else {
    *static_cast<T*>(__cvta_global_to_generic(address)) = value;
  }
}

DEVICE float half_to_float(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

DEVICE u16 float_to_half(float value) {
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}
#endif

enum Float : u16 { kHalf, kBrain, kSingle, kDouble };

struct alignas(16) Row {
  u64 from;
  u64 to;     // An offset in the target.
  u64 count;  // Elements, or bytes where the two types are equal.
  u32 first_tile;
  Float from_type, to_type;
};
static_assert(sizeof(Row) == 32, "as in tiles.rs");

// As in `convert.rs`, every conversion goes through float32, and rounds to the nearest even.
struct Half {
  u16 bits;
  DEVICE float get() const { return half_to_float(bits); }
  DEVICE void set(float value) { bits = float_to_half(value); }
};

struct Brain {
  u16 bits;
  DEVICE float get() const { return __uint_as_float(u32{bits} << 16); }
  DEVICE void set(float value) {
    const u32 wide = __float_as_uint(value);
    bits = value != value ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
};

template <class T>
struct Native {
  T number;
  DEVICE float get() const { return static_cast<float>(number); }
  DEVICE void set(float value) { number = value; }
};

// What one access moves.
template <class T, u32 N>
struct alignas(N * sizeof(T)) Pack {
  T at[N];
};

template <class T, u32 N>
DEVICE void assign(Pack<T, N>& to, const Pack<T, N>& from) {
  to = from;
}

template <class To, class From, u32 N>
DEVICE void assign(Pack<To, N>& to, const Pack<From, N>& from) {
  UNROLL for (u32 n = 0; n < N; ++n) to.at[n].set(from.at[n].get());
}

// Moves `count` packs. Neighbouring threads take neighbouring ones.
template <class To, class From>
DEVICE void sweep(u64 to, u64 from, u32 count) {
  ROLLED for (u32 first = threadIdx.x; first < count; first += kDepth * kThreads) {
    const u64 source = from + u64{first} * sizeof(From), target = to + u64{first} * sizeof(To);
    From packs[kDepth] = {};
    UNROLL for (u32 n = 0; n < kDepth; ++n) {
      if (first + n * kThreads < count) packs[n] = load<From>(source + n * kThreads * sizeof(From));
    }
    UNROLL for (u32 n = 0; n < kDepth; ++n) {
      To pack;
      assign(pack, packs[n]);
      if (first + n * kThreads < count) store(target + n * kThreads * sizeof(To), pack);
    }
  }
}

// Moves `count` elements: singly up to the target's first whole pack and after its last, and else
// by packs. False, with nothing done, if the source's packs would then be misaligned.
template <class To, class From, class ToPack, class FromPack>
DEVICE bool by_packs(u64 to, u64 from, u32 count) {
  constexpr u32 kLanes = sizeof(ToPack) / sizeof(To);
  const u32 ahead = static_cast<u32>((0 - to) % sizeof(ToPack) / sizeof(To));
  if ((from + ahead * sizeof(From)) % sizeof(FromPack) != 0) return false;
  const u32 head = ahead < count ? ahead : count, packs = (count - head) / kLanes;
  sweep<ToPack, FromPack>(to + head * sizeof(To), from + head * sizeof(From), packs);
  const u32 odd = threadIdx.x < head ? threadIdx.x : threadIdx.x + packs * kLanes;
  if (odd < count) {
    Pack<To, 1> one;
    assign(one, load<Pack<From, 1>>(from + odd * sizeof(From)));
    store(to + odd * sizeof(To), one);
  }
  return true;
}

// This block's part of a row.
template <class To, class From>
struct Tile {
  enum : u32 { kWider = sizeof(To) > sizeof(From) ? sizeof(To) : sizeof(From) };

  DEVICE Tile(const Row& row, u64 target) {
    constexpr u32 kCount = kTile / kWider;
    const u64 first = u64{blockIdx.x - row.first_tile} * kCount;
    to = target + row.to + first * sizeof(To);
    from = row.from + first * sizeof(From);
    count = row.count - first < kCount ? static_cast<u32>(row.count - first) : kCount;
  }

  u64 to, from;
  u32 count;
};

template <class Word, u32 N = 1>
DEVICE bool copy_by(const Tile<u8, u8>& tile) {
  return by_packs<u8, u8, Pack<Word, N>, Pack<Word, N>>(tile.to, tile.from, tile.count);
}

DEVICE void copy_bytes(const Row& row, u64 target) {
  const Tile<u8, u8> tile(row, target);
  if (copy_by<u32, 4>(tile) || copy_by<u64>(tile) || copy_by<u32>(tile) || copy_by<u16>(tile)) {
    return;
  }
  sweep<Pack<u8, 1>, Pack<u8, 1>>(tile.to, tile.from, tile.count);
}

template <class To, class From>
DEVICE void convert(const Row& row, u64 target) {
  const Tile<To, From> tile(row, target);
  constexpr u32 kLanes = 16 / Tile<To, From>::kWider;
  if (by_packs<To, From, Pack<To, kLanes>, Pack<From, kLanes>>(tile.to, tile.from, tile.count)) {
    return;
  }
  sweep<Pack<To, 1>, Pack<From, 1>>(tile.to, tile.from, tile.count);
}

template <Float kFrom, class From>
DEVICE void convert_from(const Row& row, u64 target) {
  if (kFrom != kHalf && row.to_type == kHalf) convert<Half, From>(row, target);
  if (kFrom != kBrain && row.to_type == kBrain) convert<Brain, From>(row, target);
  if (kFrom != kSingle && row.to_type == kSingle) convert<Native<float>, From>(row, target);
  if (kFrom != kDouble && row.to_type == kDouble) convert<Native<double>, From>(row, target);
}

// `index` has the number of each tile's row.
KERNEL void cudashare_moves(u64 target, u64 rows, u64 index) {
  const u32 number = load<u32>(index + u64{blockIdx.x} * sizeof(u32));
  const Row row = load<Row>(rows + u64{number} * sizeof(Row));
  if (row.from_type == row.to_type) return copy_bytes(row, target);
  switch (row.from_type) {
    case kHalf:
      return convert_from<kHalf, Half>(row, target);
    case kBrain:
      return convert_from<kBrain, Brain>(row, target);
    case kSingle:
      return convert_from<kSingle, Native<float>>(row, target);
    case kDouble:
      return convert_from<kDouble, Native<double>>(row, target);
  }
}
