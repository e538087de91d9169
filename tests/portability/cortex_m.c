// Starts a program on qemu's MPS2 and MPS3 boards. Newlib reaches the host's files by semihosting.
#include <stdint.h>
#include <unistd.h>

#define REGISTER(address) (*(volatile uint32_t *)(address))
enum { FAULT_STATUS = 99 };

void _start(void);

static void reset(void) {
#ifdef __ARM_FP
  REGISTER(0xE000ED88) |= 0xF << 20;  // CPACR: switches the FPU on
#endif
#ifndef __ARM_FEATURE_UNALIGNED
  REGISTER(0xE000ED14) |= 1 << 3;  // CCR: the board's Cortex-M3 then faults on unaligned accesses, as an M0+ does
#endif
  __asm__ volatile("dsb; isb");
  _start();
}

static void fault(void) { _exit(FAULT_STATUS); }

static uint64_t first_stack[32];  // until newlib has asked the host for one

__attribute__((section(".vectors"), used)) static const struct {
  void *stack;
  void (*reset)(void), (*nmi)(void), (*hard_fault)(void);
} vectors = {first_stack + 32, reset, fault, fault};
