// What float and int8 kernels both ask of gcc and clang.
#define INLINE static inline __attribute__((always_inline, unused))
#define KERNEL static __attribute__((noinline))
#define PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define UNROLL_BY(count) PRAGMA(unroll count)
#define UNROLL PRAGMA(unroll)
#define NO_UNROLL PRAGMA(nounroll)
#else
#if __GNUC__ >= 8
#define UNROLL_BY(count) PRAGMA(GCC unroll count)
#else
#define UNROLL_BY(count)  // it has no such pragma
#endif
#define UNROLL UNROLL_BY(32)
#define NO_UNROLL UNROLL_BY(1)
#endif

INLINE long imin(long a, long b) { return a < b ? a : b; }
INLINE long imax(long a, long b) { return a > b ? a : b; }

// For a size that is a constant. A small device's memcpy may go byte by byte.
INLINE void copy_bytes(void *result, const void *source, int size) {
#if defined(__arm__) && defined(__ARM_FEATURE_UNALIGNED)
  int8_t *const to = result;
  const int8_t *const from = source;
  int at = 0;
#ifdef __ARM_FEATURE_MVE
  typedef int8_t Block __attribute__((vector_size(16), aligned(1), may_alias));
  UNROLL_BY(12) for (; at + 16 <= size; at += 16) *(Block *)(to + at) = *(const Block *)(from + at);
#endif
  UNROLL_BY(12) for (; at + 4 <= size; at += 4) __builtin_memcpy(to + at, from + at, 4);
  if (size % 4 == 0) return;
  UNROLL_BY(3) for (; at < size; at++) to[at] = from[at];
#else
  __builtin_memcpy(result, source, (size_t)size);
#endif
}
