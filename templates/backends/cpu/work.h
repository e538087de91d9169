// How kernels divide their work, and how they walk a window.
typedef struct {
  long begin, end;
} Range;

// Which of several equal parts of a kernel's outer loop to do.
typedef struct {
  int index, count;
} Thread;
#define ONE_THREAD ((Thread){0, 1})

INLINE Range thread_range(long items, Thread thread) {
  if (thread.count == 1) return (Range){0, items};
  return (Range){items * thread.index / thread.count, items * (thread.index + 1) / thread.count};
}

// Results along one axis that use the same taps. A transposed window has one phase for each step of its
// stride; any other has just one. The phase's first result is `first`, and its first tap reads `origin`.
typedef struct {
  int first, results, first_tap, taps, origin;
} StridePhase;

// The taps that meet the source, for results whose first taps read from `start` to `start + spread`.
INLINE Range taps_inside(long start, long spread, long tap_step, long taps, long size) {
  const long first = ceil_div(imax(0, -start - spread), tap_step);
  return (Range){first, imin(taps, ceil_div(imax(0, size - start), tap_step))};
}

// Whether start + offset is an index below `size`. With `start` from 0 to `last_start`, most offsets need no test.
INLINE int is_within(long start, long offset, long last_start, long size) {
  return (offset >= 0 || start + offset >= 0) && (last_start + offset < size || start + offset < size);
}

// The first result of a Winograd patch along one axis. Neighbouring patches of a dilated kernel interleave.
INLINE long patch_start(long patch, long outputs, long dilation) {
  return patch / dilation * outputs * dilation + patch % dilation;
}

// While arithmetic keeps a core busy with some kernels, the next ones' operands can travel to its cache.
// Kernels call `prefetch_step` at a steady beat, and each chunk's count of beats sets the pace for the next.
enum { LINE = 64 / REAL_BYTES };
typedef struct {
  const real *from;
  long size;
} Stream;

typedef struct {
  Stream streams[MOST_STREAMS];
  long beats, pace, done;
} Prefetcher;
#define NO_PREFETCH (&(Prefetcher){.pace = 0})

INLINE void start_prefetch(Prefetcher *ahead, int is_first_chunk, const Stream streams[MOST_STREAMS]) {
  if (is_first_chunk) *ahead = (Prefetcher){.pace = 0};
  long longest = 0;
  for (int i = 0; i < MOST_STREAMS; i++) {
    ahead->streams[i] = streams[i];
    longest = imax(longest, streams[i].size);
  }
  ahead->pace = ahead->beats ? ceil_div(longest, ahead->beats * LINE) * LINE : 0;
  ahead->beats = ahead->done = 0;
}

INLINE void prefetch_step(Prefetcher *ahead) {
  const long first = ahead->done, last = ahead->done += ahead->pace;
  ahead->beats++;
  if (!ahead->pace) return;
  for (int i = 0; i < MOST_STREAMS; i++) {
    const Stream stream = ahead->streams[i];
    for (long at = first; at < imin(last, stream.size); at += LINE) prefetch(stream.from + at);
  }
}

// A kernel that knows what it will read next fetches one slice of that at each beat.
INLINE void prefetch_slice(const real *from, long size, long beat, long beats) {
  const long slice = ceil_div(size, beats * LINE) * LINE;
  for (long at = beat * slice; at < imin((beat + 1) * slice, size); at += LINE) prefetch(from + at);
}
