"""The CPU back end. Importing this package loads neither NumPy nor Numba."""
