// Denormal numbers are very slow, and a decaying momentum is full of them, so programs flush them to zero.
#if defined(__x86_64__)
#define FLUSH_DENORMALS 0x8040
INLINE unsigned long float_mode(void) { return __builtin_ia32_stmxcsr(); }
INLINE void set_float_mode(unsigned long mode) { __builtin_ia32_ldmxcsr((unsigned)mode); }
#elif defined(__aarch64__)
#define FLUSH_DENORMALS (1 << 24)
INLINE unsigned long float_mode(void) {
  unsigned long mode;
  __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
INLINE void set_float_mode(unsigned long mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
#else
#define FLUSH_DENORMALS 0
INLINE unsigned long float_mode(void) { return 0; }
INLINE void set_float_mode(unsigned long mode) { (void)mode; }
#endif
