"""64-bit integers, for devices and vector units that lack them."""
