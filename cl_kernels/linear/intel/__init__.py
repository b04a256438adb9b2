"""Linear layers on Intel's GPUs, whose subgroups load their operands straight from global memory."""
