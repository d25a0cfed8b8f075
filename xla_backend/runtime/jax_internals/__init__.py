"""All use of the private API of JAX and jaxlib."""
