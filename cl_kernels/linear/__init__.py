"""Linear layers: packed weights, and the GEMV and GEMM kernels that multiply by them."""

from pagedcl.cl_kernels.linear.linear import Linear

__all__ = ["Linear"]
