"""Layers that remember a state of fixed size for each sequence, over the flat tokens of a step."""

from pagedcl.cl_kernels.recurrent.convolution import Convolution
from pagedcl.cl_kernels.recurrent.layer import Recurrence, StateCache
from pagedcl.cl_kernels.recurrent.plan import StatePlan
from pagedcl.cl_kernels.recurrent.scan import DeltaRule, SelectiveScan

__all__ = ["Convolution", "DeltaRule", "Recurrence", "SelectiveScan", "StateCache", "StatePlan"]
