/* The little that a program needs from its machine: files, through a debugger on a board without any. */
#ifndef BOARD_H
#define BOARD_H

#include <stddef.h>

/* Reads the next bytes of the file input.bin, and returns whether there were that many. */
int board_read(void *data, size_t size);

/* Appends to the file output.bin. */
void board_write(const void *data, size_t size);

/* The ticks of the processor's clock since the last call, which must be fewer than 2^24. Cortex-M only. */
unsigned long board_ticks(void);

#endif
