// A streamed layer's history: a ring of its input's last columns, as [row][slot][depth], behind a RingCursor.
// Each step adds `added` columns, and gives those at first + window * stride + tap * dilation, counted from the oldest.
typedef struct {
  int rows, bytes, length, added, skipped, first, windows, stride, taps, dilation;
} Ring;
#define RING(type) ((Ring){ROWS, DEPTH * (int)sizeof(type), LENGTH, ADDED, SKIPPED, FIRST, WINDOWS, STRIDE, TAPS, DILATION})

// Zeros start a stream. `seen` counts columns only up to the first real one, so it never overflows.
typedef struct __attribute__((may_alias)) {
  int32_t oldest, seen;
} RingCursor;

// Padding takes the place of the columns in front of the first real one: the `skipped`, and at first the empty slots.
static __attribute__((noinline, cold, unused)) void pad_history(RingCursor *cursor, const char *padding, int padding_bytes,
                                                                int rows, int bytes, int length, int added, int skipped) {
  const int stale = cursor->seen ? added : length;
  cursor->seen += added;
  for (int age = cursor->seen > skipped ? cursor->seen - skipped : 0; age < stale; age++) {
    const int slot = cursor->oldest - 1 - age + (age < cursor->oldest ? 0 : length);
    for (int row = 0; row < rows; row++) {
      char *const to = (char *)(cursor + 1) + (row * length + slot) * bytes;
      for (int at = 0; at < bytes; at += padding_bytes) __builtin_memcpy(to + at, padding, (size_t)padding_bytes);
    }
  }
}

INLINE void step_history(void *result, const void *source, void *stored, const void *padding, int padding_bytes, Ring ring) {
  RingCursor *const cursor = stored;
  char *const slots = (char *)(cursor + 1);
  const int row_bytes = ring.length * ring.bytes;
  int oldest = cursor->oldest;
  for (int column = 0; column < ring.added; column++) {
    for (int row = 0; row < ring.rows; row++) {
      const char *const from = (const char *)source + (row * ring.added + column) * ring.bytes;
      copy_bytes(slots + row * row_bytes + oldest * ring.bytes, from, ring.bytes);
    }
    if (++oldest == ring.length) oldest = 0;
  }
  cursor->oldest = oldest;
  if (__builtin_expect(cursor->seen <= ring.skipped, 0)) {
    pad_history(cursor, padding, padding_bytes, ring.rows, ring.bytes, ring.length, ring.added, ring.skipped);
  }
  for (int window = 0; window < ring.windows; window++) {
    UNROLL_BY(5) for (int tap = 0; tap < ring.taps; tap++) {
      const int place = oldest + ring.first + window * ring.stride + tap * ring.dilation;
      const char *const from = slots + (place < ring.length ? place : place - ring.length) * ring.bytes;
      for (int row = 0; row < ring.rows; row++) {
        char *const to = (char *)result + ((row * ring.windows + window) * ring.taps + tap) * ring.bytes;
        copy_bytes(to, from + row * row_bytes, ring.bytes);
      }
    }
  }
}
