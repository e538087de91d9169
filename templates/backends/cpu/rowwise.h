// The sums of a row-wise kernel. gcc keeps a vector of one lane in memory, so such a sum is `held` as a real.
#if LANES == 1
typedef real held;
INLINE held hold(vec v) { return v[0]; }
INLINE vec release(held x) { return (vec){x}; }
#else
typedef vec held;
INLINE held hold(vec v) { return v; }
INLINE vec release(held v) { return v; }
#endif

// Multiply-adds that stay in their order. gcc otherwise loads many factors ahead, and spills sums to make room.
#if defined(GCC_HELIUM)
#define ADD_PRODUCT(sum, a, b) __asm__ volatile("vfma.f32 %q0, %q1, %q2" : "+w"(sum) : "w"(b), "w"(a))
#define ADD_SCALED(sum, a, b) __asm__ volatile("vfma.f32 %q0, %q1, %2" : "+w"(sum) : "w"(b), "r"(a))
#elif defined(__arm__) && defined(__ARM_FP) && defined(__ARM_FEATURE_FMA) && LANES == 1 && REAL_BYTES == 4
#define ADD_PRODUCT(sum, a, b) ADD_SCALED(sum, hold(a), b)
#define ADD_SCALED(sum, a, b) __asm__ volatile("vfma.f32 %0, %1, %2" : "+t"(sum) : "t"(a), "t"(hold(b)))
#else
#define ADD_PRODUCT(sum, a, b) ((sum) += hold(a) * hold(b))
#define ADD_SCALED(sum, a, b) ((sum) += (a) * hold(b))
#endif
