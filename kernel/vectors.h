// The few vector operations that the loops need, on the compiler's own vector types.
#pragma once

#include <cstdint>
#include <limits>
#include <type_traits>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#define OMLE_INLINE inline __attribute__((always_inline))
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

// Vectors of kLanes numbers, in which lane i belongs to model i % kGroup.
template <class Real, int kLanes, int kGroup>
struct Vectors {
  using Integer = std::conditional_t<sizeof(Real) == 4, std::int32_t, std::int64_t>;
  static constexpr int kBytes = kLanes * sizeof(Real), kGroupBytes = kGroup * sizeof(Real);
  typedef Real Vector __attribute__((vector_size(kBytes)));
  typedef Integer Bits __attribute__((vector_size(kBytes)));

  static OMLE_INLINE Vector load(const Real* from) {
    return *reinterpret_cast<const Vector*>(from);
  }
  static OMLE_INLINE void store(Real* to, Vector value) { *reinterpret_cast<Vector*>(to) = value; }
  static OMLE_INLINE void add(Real* to, Vector value) { store(to, load(to) + value); }
  static OMLE_INLINE Vector all(Real value) { return value - Vector{}; }
  static OMLE_INLINE Vector min(Vector a, Vector b) { return a < b ? a : b; }
  static OMLE_INLINE Vector max(Vector a, Vector b) { return a > b ? a : b; }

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
      constexpr auto lanes = std::make_integer_sequence<int, kLanes>{};
      return sum<kDistance / 2>(value + swapped<kDistance>(value, lanes));
    }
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

 private:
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

  template <int kDistance, int... kLane>
  static OMLE_INLINE Vector swapped(Vector value, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
    return __builtin_shufflevector(value, value, (kLane ^ kDistance)...);
#else
    return __builtin_shuffle(value, Bits{(kLane ^ kDistance)...});
#endif
  }
};

}  // namespace omle::OMLE_ISA
