"""What people run around programs and backends: the command line, profiler, scaffold, kit and fuzzer."""
