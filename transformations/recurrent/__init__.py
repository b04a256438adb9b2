"""Finds the recurrent layers of a model, and proves that each is one of our ops.

states       the variables of a fixed size, which are not caches of attention
region       the nodes that read such a state, and how to run them on probe inputs
recurrence   what was proved of one state, and the op's maths that it is compared with
convolution  reads a short causal convolution's weights off its response
loops        tries a loop's inputs in each role of the delta rule and of Mamba-2's scan
find         puts those steps together
padding      shows that padding before a sequence leaves its state at zero
"""
