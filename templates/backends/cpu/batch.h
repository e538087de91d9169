// The caller's samples, channels first. Offsets into them are intptr_t, as a long has only 32 bits on Windows.
enum { UINT8, INT64, FLOAT32, FLOAT64 };
typedef struct {
  const void *values;
  int type;
} InputArray;

// Converts a sample and puts its channels last. Unrolling over a few channels lets compilers interleave vectors.
// Shuffled samples lie far apart, so it also prefetches the start of the next.
#define READ_SAMPLE(to, type, values, number, next_number, channels, pixels)                                    \
  do {                                                                                                          \
    const type *restrict from = (const type *)(values) + (intptr_t)(number) * channels * pixels;                \
    for (long pixel = 0; pixel < pixels; pixel++) {                                                             \
      UNROLL_FEW for (long c = 0; c < channels; c++) to[pixel * channels + c] = (real)from[c * pixels + pixel]; \
    }                                                                                                           \
    const char *ahead = (const char *)((const type *)(values) + (intptr_t)(next_number) * channels * pixels);   \
    for (long at = 0; at < imin(channels * pixels, 1024) * (long)sizeof(type); at += 64) {                   \
      __builtin_prefetch(ahead + at, 0, 2);                                                                     \
    }                                                                                                           \
  } while (0)

// With IN_PLACE added to its type, an array has the address of each sample, whose channels are last, as in a log.
enum { IN_PLACE = 4 };
#define READ_IN_PLACE(to, type, values, number, next_number, size)                                                \
  do {                                                                                                            \
    const type *restrict from = ((const type *const *)(values))[number];                                          \
    const char *ahead = ((const char *const *)(values))[next_number];                                             \
    for (long at = 0; at < size; at++) to[at] = (real)from[at];                                                   \
    for (long at = 0; at < imin(size, 1024) * (long)sizeof(type); at += 64) __builtin_prefetch(ahead + at, 0, 2); \
  } while (0)

typedef struct {
  const InputArray *inputs;  // indexed by the constants that end in _ARRAY
  real *const *outputs;      // likewise
  const int64_t *order;      // which samples, or NULL for all in turn
  intptr_t start, count;     // this batch's part of that order
  int weights_are_prepared;  // the workspace still holds this program's packed weights
} Batch;

// Which of the caller's samples has a place in the batch. Places past the end give the last sample.
INLINE long sample_number(const Batch *batch, long place) {
  const long at = batch->start + imin(place, batch->count - 1);
  return batch->order ? (long)batch->order[at] : at;
}
