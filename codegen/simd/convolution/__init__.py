"""The CPU's convolution algorithms, which the compiler and the DNN library share."""
