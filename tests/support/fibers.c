/* Runs the groups of a grid kernel on one thread, with a fiber for each work item.

   A subgroup runs as far as it can before the next one starts, and their order turns round after each
   barrier, so a missing barrier gives wrong values on every run. */

#include <math.h>
#include <string.h>
#include <ucontext.h>

enum { MOST_ITEMS = 256, WARP = 32, STACK_BYTES = 1 << 18 };
typedef enum { ENDED, AT_BARRIER, AT_SHUFFLE, DIVERGED } Stop;
typedef void *P;
typedef void (*Kernel)(P, P, P, P, P, P, P, P, P, P, P, P, P, P, P, P);

int fiber_item, fiber_group;
long fiber_shuffle_count;

static ucontext_t scheduler, fibers[MOST_ITEMS];
static char stacks[MOST_ITEMS][STACK_BYTES];
/* What an item shows to the others of its subgroup. */
typedef struct { unsigned lhs[4], rhs[2]; } Offer;
static Offer offered[WARP], published[WARP];
static int subgroup_size;
static Stop stop;
static Kernel kernel;
static P *a;

static void yield(Stop reason) {
  stop = reason;
  swapcontext(&fibers[fiber_item], &scheduler);
}

void fiber_barrier(void) { yield(AT_BARRIER); }

int fiber_shuffle(int value, int lane) {
  offered[fiber_item % subgroup_size].lhs[0] = value;
  yield(AT_SHUFFLE);
  return published[(unsigned)lane % subgroup_size].lhs[0];
}

/* A model of NVIDIA's mma.sync of 16 rows and 8 columns, by the formulas of the PTX manual. */

typedef enum { BF16, F16, S8, U8, TF32 } Format;
typedef union { float real; unsigned bits; } Word;
_Alignas(16) unsigned fiber_lhs[4], fiber_rhs[2];
_Alignas(16) Word fiber_sums[4];

static float element(unsigned word, int number, Format format) {
  if (format == TF32) return (Word){.bits = word & ~0x1FFFu}.real;
  if (format == S8) return (signed char)(word >> 8 * number);
  if (format == U8) return (unsigned char)(word >> 8 * number);
  unsigned code = word >> 16 * number & 0xFFFF, magnitude = (code & 0x7FFF) << 13;
  if (format == BF16) return (Word){.bits = code << 16}.real;
  Word size = {.bits = magnitude};
  if ((code & 0x7C00) == 0x7C00) size.bits |= 0x7F800000;
  return (code >> 15 ? -0x1p112f : 0x1p112f) * size.real;
}

void fiber_mma(Format left, Format right) {
  int lane = fiber_item % WARP, in_word = left == TF32 ? 1 : left >= S8 ? 4 : 2;
  Word sums[4];
  memcpy(offered[lane].lhs, fiber_lhs, sizeof fiber_lhs);
  memcpy(offered[lane].rhs, fiber_rhs, sizeof fiber_rhs);
  memcpy(sums, fiber_sums, sizeof sums);
  yield(AT_SHUFFLE);
  for (int i = 0; i < 4; i++) {
    int row = lane / 4 + i / 2 * 8, column = lane % 4 * 2 + i % 2;
    for (int term = 0; term < 8 * in_word; term++) {
      int member = term / in_word % 4, half = term / (4 * in_word);
      float a = element(published[row % 8 * 4 + member].lhs[2 * half + row / 8], term % in_word, left);
      float b = element(published[column * 4 + member].rhs[half], term % in_word, right);
      if (in_word == 4) sums[i].bits += (int)(a * b);
      else sums[i].real += a * b;
    }
  }
  memcpy(fiber_sums, sums, sizeof sums);
}

/* Models of cp.async and wgmma. A copy spoils its target at once, and lands only when it is waited for. */

enum { CHUNK = 16, MOST_COPIES = 256 };
static struct { char *target; const char *source; } copies[MOST_ITEMS][MOST_COPIES];
static int copy_counts[MOST_ITEMS];
_Alignas(128) float fiber_wide_sums[32];

void fiber_copy(char *target, const char *source, int is_read) {
  int number = copy_counts[fiber_item]++;
  copies[fiber_item][number].target = memset(target, 0xFF, CHUNK);
  copies[fiber_item][number].source = is_read ? source : NULL;
}

void fiber_finish_copies(void) {
  for (int number = 0; number < copy_counts[fiber_item]; number++) {
    const char *source = copies[fiber_item][number].source;
    if (source) memcpy(copies[fiber_item][number].target, source, CHUNK);
    else memset(copies[fiber_item][number].target, 0, CHUNK);
  }
  copy_counts[fiber_item] = 0;
}

void fiber_wgmma(Format format, int columns, int is_transposed, const char *start) {
  int lane = fiber_item % WARP;
  float sums[32];
  memcpy(offered[lane].lhs, fiber_lhs, sizeof fiber_lhs);
  memcpy(sums, fiber_wide_sums, sizeof sums);
  yield(AT_SHUFFLE);
  for (int i = 0; i < columns / 2; i++) {
    int row = lane / 4 + i / 2 % 2 * 8, column = i / 4 * 8 + lane % 4 * 2 + i % 2;
    for (int term = 0; term < 16; term++) {
      unsigned word = published[row % 8 * 4 + term / 2 % 4].lhs[term / 8 * 2 + row / 8];
      size_t address = (size_t)start + (is_transposed ? term * 128 + column * 2 : column * 128 + term * 2);
      unsigned short code = *(unsigned short *)(address ^ (address >> 3 & 0x70));
      sums[i] += element(word, term % 2, format) * element(code, 0, format);
    }
  }
  memcpy(fiber_wide_sums, sums, sizeof sums);
}

/* Models of NVIDIA's ex2.approx.ftz and rcp.approx.ftz, but for their errors. */
static float flushed(float x) { return fabsf(x) < 0x1p-126f ? 0 * x : x; }
float fiber_exp2(float x) { return flushed(exp2f(x)); }
float fiber_reciprocal(float x) { return flushed(1 / flushed(x)); }

/* The calling convention lets a kernel ignore the arguments that it lacks. */
static void run_item(void) {
  kernel(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10], a[11], a[12], a[13], a[14], a[15]);
  yield(ENDED);
}

static Stop run_subgroup(int first, int count) {
  for (;;) {
    Stop common = DIVERGED;
    for (fiber_item = first; fiber_item < first + count; fiber_item++) {
      swapcontext(&scheduler, &fibers[fiber_item]);
      if (fiber_item > first && stop != common) return DIVERGED;
      common = stop;
    }
    if (common != AT_SHUFFLE) return common;
    for (int lane = 0; lane < count; lane++) published[lane] = offered[lane];
    fiber_shuffle_count++;
  }
}

static Stop run_group(int size) {
  int width = size < subgroup_size ? size : subgroup_size;
  for (int is_reversed = fiber_group % 2;; is_reversed = !is_reversed) {
    Stop common = DIVERGED;
    for (int first = 0; first < size; first += width) {
      Stop reached = run_subgroup(is_reversed ? size - width - first : first, width);
      if (first > 0 && reached != common) return DIVERGED;
      common = reached;
    }
    if (common != AT_BARRIER) return common;
  }
}

/* Returns 0, unless only some items came to a barrier or a shuffle. The last group runs first. */
int fiber_launch(Kernel function, P *arguments, int group_count, int group_size, int subgroup) {
  subgroup_size = subgroup;
  kernel = function;
  a = arguments;
  for (fiber_group = group_count - 1; fiber_group >= 0; fiber_group--) {
    for (int item = 0; item < group_size; item++) {
      getcontext(&fibers[item]);
      fibers[item].uc_stack = (stack_t){.ss_sp = stacks[item], .ss_size = STACK_BYTES};
      makecontext(&fibers[item], run_item, 0);
    }
    if (run_group(group_size) != ENDED) return 1;
  }
  return 0;
}
