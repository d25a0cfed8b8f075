"""What the kit and the fuzzer share: random programs, and their comparison with the evaluator."""
