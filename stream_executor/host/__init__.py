"""The native runtime of this process: system calls, heap, threads and signals. It knows no executor."""
