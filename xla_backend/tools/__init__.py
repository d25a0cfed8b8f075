"""What people run around programs and backends: the command line, the profiler, the scaffold and the kit."""
