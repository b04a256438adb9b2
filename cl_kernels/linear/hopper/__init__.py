"""GEMM on Hopper's warpgroups."""
