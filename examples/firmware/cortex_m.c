/* Start-up code and board.h for a Cortex-M, with Arm's semihosting for the files.
 *
 * It paints the stack before main runs, and afterwards writes to stack.bin how many bytes were touched.
 */
#include <stdint.h>

#include "board.h"

enum { OPEN = 0x01, WRITE = 0x05, READ = 0x06, EXIT = 0x18 };
enum { FOR_READING = 1, FOR_WRITING = 5 };
enum { SUCCEEDED = 0x20026, FAILED = 0x20023 };

#define PAINT 0xC0DEFACEu
#define COPROCESSOR_ACCESS (*(volatile uint32_t *)0xE000ED88)
#define TIMER_CONTROL (*(volatile uint32_t *)0xE000E010)
#define TIMER_RELOAD (*(volatile uint32_t *)0xE000E014)
#define TIMER_VALUE (*(volatile uint32_t *)0xE000E018)
#define TIMER_MASK 0xFFFFFFu

extern uint32_t data_in_flash[], data_start[], data_end[], zeroed_end[], stack_bottom[], stack_top[];
int main(void);

static uintptr_t input, output;

static uintptr_t semihost(uintptr_t operation, uintptr_t argument) {
    register uintptr_t r0 __asm__("r0") = operation;
    register uintptr_t r1 __asm__("r1") = argument;
    __asm__ volatile("bkpt 0xAB" : "+r"(r0) : "r"(r1) : "memory");
    return r0;
}

static uintptr_t file_call(uintptr_t operation, uintptr_t first, uintptr_t second, uintptr_t third) {
    const uintptr_t block[] = {first, second, third};
    return semihost(operation, (uintptr_t)block);
}

#define OPEN_FILE(name, mode) file_call(OPEN, (uintptr_t)name, mode, sizeof name - 1)

int board_read(void *data, size_t size) { return file_call(READ, input, (uintptr_t)data, size) == 0; }

void board_write(const void *data, size_t size) { file_call(WRITE, output, (uintptr_t)data, size); }

unsigned long board_ticks(void) {
    static uint32_t last;
    uint32_t now = TIMER_VALUE, elapsed = (last - now) & TIMER_MASK;
    last = now;
    return elapsed;
}

static void fault(void) { semihost(EXIT, FAILED); }

void reset(void) {
    volatile uint32_t *word, *in_use;
    uint32_t used;
    int status;
#ifdef __ARM_FP
    COPROCESSOR_ACCESS |= 0xFu << 20; /* Switches on the FPU, and Helium. */
    __asm__ volatile("dsb\n isb");
#endif
    for (word = data_start; word < data_end; word++) *word = data_in_flash[word - data_start];
    for (; word < zeroed_end; word++) *word = 0;
    TIMER_RELOAD = TIMER_MASK;
    TIMER_CONTROL = 5; /* SysTick counts down on the processor's clock, and raises no interrupt. */
    input = OPEN_FILE("input.bin", FOR_READING);
    output = OPEN_FILE("output.bin", FOR_WRITING);

    __asm__ volatile("mov %0, sp" : "=r"(in_use));
    for (word = stack_bottom; word < in_use; word++) *word = PAINT;
    status = main();
    for (word = stack_bottom; word < in_use && *word == PAINT;) word++;
    used = (uint32_t)(in_use - word) * sizeof *word;
    file_call(WRITE, OPEN_FILE("stack.bin", FOR_WRITING), (uintptr_t)&used, sizeof used);
    semihost(EXIT, status ? FAILED : SUCCEEDED);
}

__attribute__((section(".vectors"), used)) static const struct {
    uint32_t *stack;
    void (*handlers[3])(void);
} vectors = {stack_top, {reset, fault, fault}};
