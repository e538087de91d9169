// Vectors of one size. Sums are signed. Unsigned words and shorts wrap around.
#pragma GCC diagnostic ignored "-Wpsabi"  // no vector crosses a call
enum { BYTES = 4 * LANES, TERMS = GROUP * LANES };
typedef int32_t Sums __attribute__((vector_size(BYTES), may_alias));
typedef uint32_t Words __attribute__((vector_size(BYTES), may_alias));
typedef uint16_t Shorts __attribute__((vector_size(BYTES), may_alias));
typedef int8_t Bytes __attribute__((vector_size(BYTES), may_alias));
typedef Sums LooseSums __attribute__((aligned(1)));
typedef int32_t LooseWord __attribute__((aligned(1), may_alias));

// Loads may reach past the end of a tensor, into the arena. Those lanes meet zero weights, or are never stored.
INLINE Sums load(const void *from) { return *(const LooseSums *)from; }
INLINE void store(void *to, Sums v) { *(LooseSums *)to = v; }
INLINE Sums splat(int32_t value) { return (Sums){0} + value; }
INLINE Sums broadcast(const void *from) { return splat(*(const LooseWord *)from); }
