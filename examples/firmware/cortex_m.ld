/* For QEMU's boards mps2-an386 and mps3-an547.
 * The link defines ram_bytes and stack_bytes, and fails if they do not fit. */
MEMORY {
    FLASH (rx) : ORIGIN = 0x00000000, LENGTH = 4M
    RAM (rw) : ORIGIN = 0x21000000, LENGTH = 4M
}
ENTRY(reset)
SECTIONS {
    .text : { KEEP(*(.vectors)) *(.text*) } > FLASH
    .rodata : { *(.rodata*) . = ALIGN(4); } > FLASH
    /* The stack is lowest, so that it cannot grow into the data. */
    .stack (NOLOAD) : { stack_bottom = .; . += stack_bytes; . = ALIGN(8); stack_top = .; } > RAM
    .data : { data_start = .; *(.data*) . = ALIGN(4); data_end = .; } > RAM AT > FLASH
    .bss (NOLOAD) : { *(.bss*) . = ALIGN(4); zeroed_end = .; } > RAM
    data_in_flash = LOADADDR(.data);
    /DISCARD/ : { *(.ARM.exidx*) }
}
ASSERT(zeroed_end - ORIGIN(RAM) <= ram_bytes, "the program needs more RAM than ram_bytes")
