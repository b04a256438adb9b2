"""Mixtures of experts: routing, and the linear kernels' products for the chosen experts only."""

from pagedcl.cl_kernels.experts.experts import Experts
from pagedcl.cl_kernels.experts.routing import Router, Routing
from pagedcl.cl_kernels.linear.programs import ClampedGate

__all__ = ["ClampedGate", "Experts", "Router", "Routing"]
