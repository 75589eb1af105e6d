// The few vector operations that the loops need, on the compiler's own vector types.
#pragma once

#include <cstdint>
#include <limits>
#include <type_traits>
#include <utility>

#include "loops.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

#define OMLE_INLINED __attribute__((always_inline))
#define OMLE_INLINE inline OMLE_INLINED
#define OMLE_UNROLL _Pragma("GCC unroll 16")

namespace omle::OMLE_ISA {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kVectorBytes = 16, kRegisters = 32;
#else
constexpr int kVectorBytes = 16, kRegisters = 16;
#endif

// The pointer, as a register of its own. x86 splits an instruction whose address has an index.
template <class T>
OMLE_INLINE T* plain(T* pointer) {
  __asm__("" : "+r"(pointer));
  return pointer;
}

// Vectors of kLanes numbers, in which lane i belongs to model i % kGroup.
template <class Real, int kLanes, int kGroup>
struct Vectors {
  using Integer = std::conditional_t<sizeof(Real) == 4, std::int32_t, std::int64_t>;
  static constexpr int kBytes = kLanes * sizeof(Real), kGroupBytes = kGroup * sizeof(Real);
  typedef Real Vector __attribute__((vector_size(kBytes)));
  typedef Integer Bits __attribute__((vector_size(kBytes)));
  static constexpr Real kInfinity = std::numeric_limits<Real>::infinity();

  static OMLE_INLINE Vector load(const Real* from) {
    return *reinterpret_cast<const Vector*>(from);
  }
  static OMLE_INLINE void store(Real* to, Vector value) { *reinterpret_cast<Vector*>(to) = value; }
  static OMLE_INLINE void add(Real* to, Vector value) { store(to, load(to) + value); }
  static OMLE_INLINE Vector all(Real value) { return value - Vector{}; }
  static OMLE_INLINE Vector min(Vector a, Vector b) { return a < b ? a : b; }
  static OMLE_INLINE Vector max(Vector a, Vector b) { return a > b ? a : b; }

  // Loads and stores at any address. With a mask they touch only its lanes, and load 0 elsewhere.
  static OMLE_INLINE Vector load_any(const Real* from) {
    Vector value;
    __builtin_memcpy(&value, from, kBytes);
    return value;
  }
#if defined(__AVX512F__)
  using Mask = unsigned;
  static OMLE_INLINE Mask first_lanes(Size count) { return count < kLanes ? (1 << count) - 1 : ~0; }
  static OMLE_INLINE Vector load_any(const Real* from, Mask mask) {
    return sizeof(Real) == 4 ? Vector(_mm512_maskz_loadu_ps(mask, from))
                             : Vector(_mm512_maskz_loadu_pd(mask, from));
  }
  static OMLE_INLINE void store_any(Real* to, Vector value, Mask mask) {
    sizeof(Real) == 4 ? _mm512_mask_storeu_ps(to, mask, __m512(value))
                      : _mm512_mask_storeu_pd(to, mask, __m512d(value));
  }
#else
  using Mask = int;
  static OMLE_INLINE Mask first_lanes(Size count) { return count < kLanes ? count : kLanes; }
  static OMLE_INLINE Vector load_any(const Real* from, Mask count) {
#ifdef __AVX2__
    const auto mask = __m256i(lane_numbers(kEachLane) < Integer{count});
    return Vector(_mm256_maskload_ps(reinterpret_cast<const float*>(from), mask));
#else
    if (count == kLanes) return load_any(from);
    Vector value{};
    OMLE_UNROLL
    for (int j = 0; j < kLanes - 1; ++j) value[j] = j < count ? from[j] : 0;
    return value;
#endif
  }
  static OMLE_INLINE void store_any(Real* to, Vector value, Mask count) {
    if (count == kLanes) return void(__builtin_memcpy(to, &value, kBytes));
    OMLE_UNROLL
    for (int j = 0; j < kLanes - 1; ++j) {
      if (j < count) to[j] = value[j];
    }
  }
#endif

  // One number for each model, repeated along the vector.
  static OMLE_INLINE Vector spread(const Real* from) {
    if constexpr (kGroup == 1) {
      return all(*from);
    } else if constexpr (kGroup == kLanes) {
      return load(from);
    } else {
      [[maybe_unused]] const float* bytes = reinterpret_cast<const float*>(from);
#if defined(__AVX512F__)
      if constexpr (kGroupBytes == 32) {
        return Vector(_mm512_maskz_broadcast_f32x8(0xffff, _mm256_load_ps(bytes)));
      } else {
        return Vector(_mm512_maskz_broadcast_f32x4(0xffff, _mm_load_ps(bytes)));
      }
#elif defined(__AVX2__)
      return Vector(_mm256_broadcast_ps(reinterpret_cast<const __m128*>(bytes)));
#endif
    }
  }

  static OMLE_INLINE void store_group(Real* to, Vector value) {
    store_first(to, value, std::make_integer_sequence<int, kGroup>{});
  }

  // Each model's sum, in all of its lanes.
  template <int kDistance = kLanes / 2>
  static OMLE_INLINE Vector sum(Vector value) {
    if constexpr (kDistance < kGroup) {
      return value;
    } else {
      return sum<kDistance / 2>(value + swapped<kDistance>(value, kEachLane));
    }
  }

  // Lane i of the result is the sum of vector i. It overwrites the vectors.
  template <int kDistance = kLanes / 2>
  static OMLE_INLINE Vector each_sum(Vector (&vectors)[kLanes]) {
    OMLE_UNROLL
    for (int i = 0; i < kDistance; ++i) {
      exchange<kDistance>(vectors[i], vectors[i + kDistance], kEachLane);
      vectors[i] += vectors[i + kDistance];
    }
    if constexpr (kDistance > 1) return each_sum<kDistance / 2>(vectors);
    return vectors[0];
  }

  template <int kDistance = kLanes / 2>
  static OMLE_INLINE void transpose(Vector (&vectors)[kLanes]) {
    OMLE_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      if (!(i & kDistance)) exchange<kDistance>(vectors[i], vectors[i | kDistance], kEachLane);
    }
    if constexpr (kDistance > 1) transpose<kDistance / 2>(vectors);
  }

  // The power of two that takes a value into [1, 2). It is finite even for 0.
  static OMLE_INLINE Vector scale(Vector value) {
    return Vector((2 * kBias << kFraction) - (Bits(value) & (2 * kBias + 1) << kFraction));
  }

  // Minus the base-2 logarithm of a power of two.
  static OMLE_INLINE Vector exponent(Vector scale) {
    return __builtin_convertvector(kBias - (Bits(scale) >> kFraction), Vector);
  }

  // The logarithm of a value in [1, 2), by the series of 2 artanh z.
  static OMLE_INLINE Vector log(Vector value) {
    const Vector z = (value - 1) / (value + 1);
    Vector series{};
    OMLE_UNROLL
    for (int k = 2 * sizeof(Real) - 1; k >= 0; --k)
      series = series * (z * z) + Real{2} / (2 * k + 1);
    return series * z;
  }

  // The exponential of a value of at most 0. It is 0 only for -inf, and else a normal number.
  static OMLE_INLINE Vector exp(Vector value) {
    constexpr Real kHigh = 0x1.62ep-1, kLow = 0x1.0bfbe8e7bcd5ep-15;  // the two parts of log 2
    constexpr Real kRounder = Integer{3} << (kFraction - 1);
    const Vector x = max(all((2 - kBias) * Real(kLog2)), value);
    const Vector rounded = x * Real(1 / kLog2) + kRounder, power = rounded - kRounder;
    const Vector rest = x - power * kHigh - power * kLow;
    constexpr int kTerms = sizeof(Real) == 4 ? 7 : 13;
    Real factor = 1;
    OMLE_UNROLL
    for (int k = 2; k <= kTerms; ++k) factor /= k;
    Vector series = all(factor);
    OMLE_UNROLL
    for (int k = kTerms; k > 0; --k) series = series * rest + (k == 1 ? 1 : factor *= k);
    const Bits exponent = Bits(rounded) - Bits(all(kRounder)) + kBias;
    return value == -kInfinity ? Vector{} : series * Vector(exponent << kFraction);
  }

 private:
  static constexpr auto kEachLane = std::make_integer_sequence<int, kLanes>{};
  static constexpr int kFraction = std::numeric_limits<Real>::digits - 1;
  static constexpr Integer kBias = std::numeric_limits<Real>::max_exponent - 1;

  template <int... kLane>
  static OMLE_INLINE void store_first(Real* to, Vector value,
                                      std::integer_sequence<int, kLane...>) {
    typedef Real Group __attribute__((vector_size(kGroupBytes)));
    if constexpr (kGroup == 1) {
      *to = value[0];
    } else {
      *reinterpret_cast<Group*>(to) = Group{value[kLane]...};
    }
  }

  template <int... kLane>
  static OMLE_INLINE Bits lane_numbers(std::integer_sequence<int, kLane...>) {
    return Bits{kLane...};
  }

  // Lanes of `a` followed by `b`.
  template <int... kLane>
  static OMLE_INLINE Vector picked(Vector a, Vector b) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, kLane...);
#else
    return __builtin_shuffle(a, b, Bits{kLane...});
#endif
  }

  template <int kDistance, int... kLane>
  static OMLE_INLINE Vector swapped(Vector value, std::integer_sequence<int, kLane...>) {
    return picked<(kLane ^ kDistance)...>(value, value);
  }

  // Swaps the lanes of `a` whose number has the bit kDistance for those of `b` that lack it.
  template <int kDistance, int... kLane>
  static OMLE_INLINE void exchange(Vector& a, Vector& b, std::integer_sequence<int, kLane...>) {
    const Vector low = picked<(kLane & kDistance ? kLanes + kLane - kDistance : kLane)...>(a, b);
    b = picked<(kLane & kDistance ? kLanes + kLane : kLane + kDistance)...>(a, b), a = low;
  }
};

}  // namespace omle::OMLE_ISA
