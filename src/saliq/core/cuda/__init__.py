"""Compiling and launching CUDA C++, for the products and for the solver."""
