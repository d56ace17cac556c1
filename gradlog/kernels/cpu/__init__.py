"""The Numba kernel for host memory. Importing this package or `threads` loads no Numba."""
