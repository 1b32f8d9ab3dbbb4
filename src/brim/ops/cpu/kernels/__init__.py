"""The CPU kernels, in Numba. Only the compiling child process imports them."""
