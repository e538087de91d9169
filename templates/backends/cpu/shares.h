// Shares of loops.
typedef struct {
  long begin, end;
} Range;

// One of `count` even parts of a loop. Its thread has just run the `run` shares in front of it.
typedef struct {
  int index, count, run;
} Share;
#define WHOLE ((Share){0, 1, 0})

INLINE Share share_of(int64_t index, int64_t count) { return (Share){(int)index, (int)count, 0}; }

INLINE Range share_range(int64_t items, Share share) {
  if (share.count == 1) return (Range){0, items};
  return (Range){items * share.index / share.count, items * (share.index + 1) / share.count};
}

INLINE int64_t run_start(int64_t items, Share share) { return items * (share.index - share.run) / share.count; }
