"""The KV cache of a whole model, on the device."""

from collections.abc import Sequence

from pagedcl.cache.groups import LayerMemory, group_layers
from pagedcl.cl_kernels.attention import KVCache, PagedAttention


class PagedCache:
    """One pool of blocks for all cache groups. Their first layers share a `KVCache`, and so on.

    `owners` has, for each layer, the layer whose pages it reads. That is usually itself.
    """

    def __init__(
        self, layers: Sequence[PagedAttention], windows: Sequence[int], owners: Sequence[int]
    ) -> None:
        writers = list(dict.fromkeys(owners))
        self._pages = [writers.index(owner) for owner in owners]
        memories = []
        for writer in writers:
            seen = [window for window, owner in zip(windows, owners, strict=True) if owner == writer]
            memories.append(LayerMemory(max(seen) if all(seen) else 0, layers[writer].cache_layout))
        self.groups = group_layers(memories)
        self.num_blocks = 0
        self._group_of = {page: number for number, group in enumerate(self.groups) for page in group.layers}
        fullest = max((group.layers for group in self.groups), key=len)
        self._makers = [layers[writers[page]] for page in fullest]
        self._caches: list[KVCache] = []
        self.bytes_per_block: int = sum(layer.bytes_per_block for layer in self._makers)

    def group_of(self, layer: int) -> int:
        return self._group_of[self._pages[layer]]

    def of_layer(self, layer: int) -> KVCache:
        return self._caches[self.groups[self.group_of(layer)].layers.index(self._pages[layer])]

    def resize(self, num_blocks: int) -> None:
        """Change the number of blocks, keeping their content. Only one layer is held twice at a time."""
        if not num_blocks:
            self._caches = []
        elif not self._caches:
            self._caches = [layer.new_cache(num_blocks) for layer in self._makers]
        for number, cache in enumerate(self._caches):
            if cache.num_blocks != num_blocks:
                self._caches[number] = cache.resized(num_blocks)
        self.num_blocks = num_blocks

    def copy_blocks(self, copies: Sequence[tuple[int, int]]) -> None:
        """In each (source, target), the target gets what the source held before the call."""
        for cache in self._caches if copies else ():
            cache.copy_blocks(*zip(*copies, strict=True))
