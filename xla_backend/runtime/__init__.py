"""What every backend plugs into: compilers, executables, devices, the registry and custom calls."""
