"""HLO, the IR of whole programs: ops, verifier, printer and evaluator."""
