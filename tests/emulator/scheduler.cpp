// Runs a grid on one host thread: one block at a time, and in it one warp at a time, as far as that can go.
// So a warp is a whole barrier ahead of the next, and a missing barrier shows as a wrong result.
//
// A CUDA thread keeps a fibre only while it waits. One that never waits hands its fibre to the next thread, so
// a kernel without barriers is a plain loop. Fibres are made once, and switch by _longjmp, which makes no system call.
#undef _FORTIFY_SOURCE  // it takes a jump to another stack for an error
#define _XOPEN_SOURCE 700
#include <setjmp.h>
#include <stdlib.h>
#include <ucontext.h>

extern "C" {
struct Place { unsigned x; } threadIdx, blockIdx;
unsigned long long blocks_begun;
}

namespace {

constexpr unsigned WARP = 32, MOST_THREADS = 1024, STACK_BYTES = 64 * 1024;

enum State { UNBEGUN, READY, AT_BARRIER, AT_EXCHANGE, ENDED };

struct Fibre { jmp_buf context; };

struct Thread {
  State state;
  Fibre* fibre;
  unsigned long long brought[2];  // for exchanges in turn: a lane may be one ahead of those that read it
  unsigned exchanges;
};

void (*entry)(void**);
void** arguments;
unsigned block_size, turn;
bool backwards;
const char* fault;
Thread threads[MOST_THREADS];
Fibre *idle[MOST_THREADS + 1], *newborn;
unsigned idle_count;
jmp_buf host;

Thread& in_turn(unsigned place) { return threads[backwards ? block_size - 1 - place : place]; }

// Lets the threads from `first` on go, if all of them wait at the same kind of meeting point.
bool release(unsigned first, unsigned count, State meeting) {
  unsigned waiting = 0;
  for (unsigned place = first; place < first + count; place++) waiting += in_turn(place).state == meeting;
  if (waiting && waiting < count)
    fault = meeting == AT_BARRIER ? "some threads of a block missed a barrier" : "some lanes of a warp missed a shuffle";
  if (waiting < count) return false;
  for (unsigned place = first; place < first + count; place++) in_turn(place).state = READY;
  return true;
}

// The thread to run next, or none when the block is over.
Thread* next_thread() {
  if (turn % WARP == 0 && turn > 0 && release(turn - WARP, WARP, AT_EXCHANGE)) turn -= WARP;
  if (turn == block_size && !fault && release(0, block_size, AT_BARRIER)) turn = 0;
  if (turn == block_size || fault) return nullptr;
  Thread* thread = &in_turn(turn++);
  threadIdx.x = thread - threads;
  return thread;
}

[[noreturn]] void resume(Thread* thread) {
  if (!thread) _longjmp(host, 1);
  if (thread->state == UNBEGUN) thread->fibre = idle[--idle_count];
  _longjmp(thread->fibre->context, 1);
}

void wait(State meeting) {
  Thread& self = threads[threadIdx.x];
  self.state = meeting;
  if (!_setjmp(self.fibre->context)) resume(next_thread());
}

void serve() {
  Fibre* const self = newborn;
  if (!_setjmp(self->context)) _longjmp(host, 1);
  for (;;) {
    entry(arguments);
    threads[threadIdx.x].state = ENDED;
    Thread* next = next_thread();
    if (next && next->state == UNBEGUN) {
      next->fibre = self;
    } else {
      idle[idle_count++] = self;
      if (!_setjmp(self->context)) resume(next);
    }
  }
}

void add_fibre() {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = static_cast<char*>(malloc(STACK_BYTES));
  context.uc_stack.ss_size = STACK_BYTES - idle_count % 64 * 320;  // staggered, to spread over the cache's sets
  makecontext(&context, serve, 0);
  idle[idle_count++] = newborn = new Fibre;
  if (!_setjmp(host)) setcontext(&context);
}

void run_block() {
  blocks_begun++;
  turn = 0;
  for (unsigned n = 0; n < block_size; n++) threads[n] = {};
  if (!_setjmp(host)) resume(next_thread());
}

}  // namespace

extern "C" void __syncthreads() { wait(AT_BARRIER); }

extern "C" unsigned long long exchange_in_warp(unsigned long long bits, unsigned lane) {
  Thread& self = threads[threadIdx.x];
  const unsigned slot = self.exchanges++ % 2;
  self.brought[slot] = bits;
  wait(AT_EXCHANGE);
  return threads[threadIdx.x / WARP * WARP + lane].brought[slot];
}

// Gives the fault that stopped the grid, if any. Every other block runs its warps and lanes backwards. `flipped`
// swaps which, and runs the blocks backwards too.
extern "C" const char* launch(void (*kernel)(void**), void** values, unsigned blocks, unsigned size, bool flipped) {
  entry = kernel, arguments = values, block_size = size, fault = nullptr;
  while (idle_count < size) add_fibre();  // a fault strands the fibres that were waiting
  for (unsigned n = 0; n < blocks && !fault; n++) {
    blockIdx.x = flipped ? blocks - 1 - n : n;
    backwards = (blockIdx.x + flipped) % 2;
    run_block();
  }
  return fault;
}
