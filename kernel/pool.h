// Aligned memory, and a pool of rows or matrices that are found by a key.
#pragma once

#include <new>
#include <vector>

#include "loops.h"

namespace omle {

template <class T>
struct Aligned {
  using value_type = T;
  Aligned() = default;
  template <class U>
  Aligned(const Aligned<U>&) {}
  T* allocate(std::size_t count) {
    return static_cast<T*>(operator new(count * sizeof(T), std::align_val_t{64}));
  }
  void deallocate(T* memory, std::size_t) { operator delete(memory, std::align_val_t{64}); }
  bool operator==(const Aligned&) const { return true; }
  bool operator!=(const Aligned&) const { return false; }
};

template <class Real>
using Buffer = std::vector<Real, Aligned<Real>>;

template <class Vector>
void grow(Vector& vector, Size size) {
  if (Size(vector.size()) < size) vector.resize(size);
}

template <class Real>
struct Pool {
  Size size;                         // of an entry
  std::vector<std::int32_t> places;  // by key; -1 until the entry is built
  std::vector<Size> keys;            // by place
  Buffer<Real> values, gradients, earlier;

  void reset(Size key_count, Size entry_size) {
    size = entry_size, places.assign(key_count, -1);
    keys.clear(), values.clear(), gradients.clear(), earlier.clear();
  }

  // Adds an entry of zeros, and returns its place.
  std::int32_t append(Size key) {
    keys.push_back(key);
    if (Size(keys.size()) * size > Size(values.size())) {  // for several entries at a time
      values.resize(values.size() + size * (1 + 1024 / size)), gradients.resize(values.size());
    }
    return places[key] = static_cast<std::int32_t>(keys.size() - 1);
  }

  Real* value(Size place) { return &values[place * size]; }
  Real* gradient(Size place) { return &gradients[place * size]; }

  // Moves the gradients aside, so that no running sum grows long enough to lose precision.
  void set_aside() {
    earlier.resize(gradients.size());
    for (std::size_t i = 0; i < earlier.size(); ++i) earlier[i] += gradients[i], gradients[i] = 0;
  }
  void take_back() {
    for (std::size_t i = 0; i < earlier.size(); ++i) gradients[i] += earlier[i];
  }
};

}  // namespace omle
