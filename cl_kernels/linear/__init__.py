"""Linear layers: packed weights, and the GEMV and GEMM kernels that multiply by them."""

from pagedcl.cl_kernels.linear.linear import Linear
from pagedcl.cl_kernels.linear.weights import Matrix

__all__ = ["Linear", "Matrix"]
