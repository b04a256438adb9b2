"""The proof that a model's attention can be paged, and the rewrite that rests on it.

caches        finds each layer's keys and values, and which heads share them
static_model  fixes the batch and the lengths at primes, so that each dimension shows what it counts
flow          follows the tokens through the graph, and lists what it had to assume (layouts has the rules)
experts       lets that walk pass a dispatch to experts
step_values   computes the masks and the assumed values for a pretended step
probe         tries them on ever longer steps (fits and token_fits have the hypotheses)
image_probe   tries the masks again with images among the tokens
proof         puts those steps together
flatten       rewrites the model to take a flat list of tokens
"""


class Declined(Exception):
    """Something cannot be proved. The message completes "the layer was left because ..."."""

    def __init__(self, reason: str, layer: int | None = None) -> None:
        super().__init__(reason)
        self.layer = layer  # None if the reason holds for the whole model
