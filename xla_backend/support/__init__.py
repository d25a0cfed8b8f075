"""What every layer may use: errors, options, limits, files and child processes."""
