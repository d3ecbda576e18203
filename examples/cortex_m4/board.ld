/* Arm's MPS2 board with the AN386 image. QEMU loads .data in place, so nothing copies it. */
MEMORY {
    flash (rx) : ORIGIN = 0, LENGTH = 4M
    ram (rw) : ORIGIN = 0x20000000, LENGTH = 4M
}

SECTIONS {
    .text : { KEEP(*(.vectors)) *(.text*) KEEP(*(.init)) KEEP(*(.fini)) *(.rodata*) } > flash
    .ARM.exidx : { *(.ARM.exidx*) } > flash
    .data : { *(.data*) } > ram
    .bss : { __bss_start__ = .; *(.bss*) *(COMMON) __bss_end__ = .; } > ram
    end = ALIGN(8);
    __end__ = end;
    stack_top = ORIGIN(ram) + LENGTH(ram);
}
