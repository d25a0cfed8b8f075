"""All use of the private API of JAX and jaxlib. Their parts that JAX's start does not load are lazy."""
