// 16-byte memory accesses, the widest that one thread can issue.
#pragma once

#include "core/cuda/runtime.cuh"

namespace pycsx {

inline constexpr int kPacketBytes = 16;

template <typename T>
struct alignas(kPacketBytes) Packet {
  static constexpr int kSize = kPacketBytes / sizeof(T);
  T values[kSize];
};

PYCSX_INLINE bool is_packet_aligned(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % kPacketBytes == 0;
}

template <typename T>
PYCSX_DEVICE Packet<T> load_packet(const T* source) {
  return *reinterpret_cast<const Packet<T>*>(source);
}

template <typename T>
PYCSX_DEVICE void store_packet(T* destination, const Packet<T>& packet) {
  *reinterpret_cast<Packet<T>*>(destination) = packet;
}

// These access only the first `count` elements, one at a time unless the packet is whole and
// aligned. The other elements of a loaded packet are zero.

template <typename T>
PYCSX_DEVICE Packet<T> load_packet(const T* source, int count, bool is_aligned) {
  if (is_aligned && count >= Packet<T>::kSize) return load_packet(source);
  Packet<T> packet;
  PYCSX_UNROLL
  for (int j = 0; j < Packet<T>::kSize; ++j) packet.values[j] = j < count ? source[j] : T{};
  return packet;
}

template <typename T>
PYCSX_DEVICE void store_packet(T* destination, const Packet<T>& packet, int count,
                               bool is_aligned) {
  if (is_aligned && count >= Packet<T>::kSize) return store_packet(destination, packet);
  PYCSX_UNROLL
  for (int j = 0; j < Packet<T>::kSize; ++j) {
    if (j < count) destination[j] = packet.values[j];
  }
}

}  // namespace pycsx
