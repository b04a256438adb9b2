"""From an ov.Model and the shapes of its inputs to kernel launches.

graph.py reads the model once. trace.py walks it for given shapes, applying the rules in ops/. Most rules
only build expressions (tensors.py, movement.py); kernel.py and fuser.py write a kernel for an expression
when its value has to be in memory.
"""
