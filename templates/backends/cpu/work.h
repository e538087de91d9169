// Convolution windows, prefetching, and buffers.

// The taps that meet the source, for results whose first taps read from `start` to `start + spread`.
INLINE Range taps_inside(long start, long spread, long tap_step, long taps, long size) {
  const long first = ceil_div(imax(0, -start - spread), tap_step);
  return (Range){first, imin(taps, ceil_div(imax(0, size - start), tap_step))};
}

// Whether start + offset is an index below `size`. With `start` from 0 to `last_start`, most offsets need no test.
INLINE int is_within(long start, long offset, long last_start, long size) {
  return (offset >= 0 || start + offset >= 0) && (last_start + offset < size || start + offset < size);
}

// Prefetches the next kernels' operands while compute-bound kernels run. Each step of an innermost loop asks for a few
// lines: a longer burst would fill the miss buffers, and stall the arithmetic that is meant to hide it.
enum { CACHE_LINE = 64 };
typedef struct {
  const void *from;
  long bytes;
} Stream;

typedef struct {
  const char *at;
  long stride;  // 0 once all streams have ended
} Cursor;

typedef struct {
  Cursor cursor;
  long bytes_left, next;
  Stream streams[MAX_STREAMS];
} Prefetcher;

INLINE void next_stream(Prefetcher *prefetcher) {
  const Stream stream = prefetcher->next < MAX_STREAMS ? prefetcher->streams[prefetcher->next++] : (Stream){0, 0};
  prefetcher->cursor = stream.bytes > 0 ? (Cursor){stream.from, CACHE_LINE} : (Cursor){(const char *)prefetcher, 0};
  prefetcher->bytes_left = stream.bytes > 0 ? stream.bytes : 1;
}

// For a loop that will prefetch so many lines.
INLINE Cursor claim_lines(Prefetcher *prefetcher, long lines) {
  if (__builtin_expect(prefetcher->bytes_left <= 0, 0)) next_stream(prefetcher);
  const Cursor cursor = prefetcher->cursor;
  prefetcher->cursor.at += lines * cursor.stride;
  prefetcher->bytes_left -= lines * cursor.stride;
  return cursor;
}

INLINE void prefetch_lines(Cursor *cursor, long lines) {
  UNROLL for (long line = 0; line < lines; line++) prefetch(cursor->at + line * CACHE_LINE);
  cursor->at += lines * cursor->stride;
}

// For a kernel that knows what it reads next: prefetches one of `steps` equal slices of that.
INLINE void prefetch_slice(const void *from, long bytes, long step, long steps) {
  const long slice = ceil_div(bytes, steps * CACHE_LINE) * CACHE_LINE;
  for (long at = step * slice; at < imin((step + 1) * slice, bytes); at += CACHE_LINE) prefetch((const char *)from + at);
}

// Declares a union's member at a byte offset. Buffers overlap where their lifetimes do not.
#define AT(offset, member) struct { char PADDING(__LINE__)[offset]; member; }
#define PADDING(line) PADDING_AT(line)
#define PADDING_AT(line) PADDING_##line
#define ZERO(buffer) memset(buffer, 0, sizeof buffer)
