"""The machine: its C compiler, the cache of what that built, and the memory and threads that programs run on."""
