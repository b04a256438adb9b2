"""Keys with outlying channels, such as those of Qwen2's bias, in a quantised cache.

A key has one scale, so a channel near 150 would leave the others, near 1, a code or two. Such a channel is
stored as digits instead, each in a column of its own, and the queries are widened to match (digits.cl):

    k = 64 * high + low        q * k = (64 * q) * high + q * low

To attention that is just a longer key, so its kernels are the same as for any other.
"""

from dataclasses import dataclass, replace

import numpy as np

from pagedcl.cl_kernels.attention.geometry import MAX_HEAD_SIZE, Geometry
from pagedcl.cl_kernels.device.source import Defines
from pagedcl.cl_kernels.pieces import round_up

_TOP_WEIGHT = 64
# An outlier is above this, and this many times its head's lower quartile. Other channels are near 1 to 4.
_SMALLEST_OUTLIER, _OUTLIER_RATIO = 16, 12
_COLUMN = np.dtype([("channel", np.int16), ("weight", np.uint8), ("top_weight", np.uint8)])


@dataclass(frozen=True)
class KeyDigits:
    plain: Geometry
    channels: tuple[tuple[int, ...], ...]  # that have digits: equally many in each KV head

    @classmethod
    def choose(cls, plain: Geometry, magnitudes: np.ndarray) -> "KeyDigits | None":
        """From the typical magnitude of each channel of each KV head. None if the keys need no digits."""
        if not cls.may_serve(plain):
            return None
        size, upper_digits = plain.k_size, len(_upper_weights(plain))
        magnitudes = np.abs(magnitudes).reshape(plain.kv_heads, size)
        usual = np.quantile(magnitudes, 0.25, axis=1, keepdims=True)
        is_outlier = magnitudes > np.maximum(_SMALLEST_OUTLIER, _OUTLIER_RATIO * usual)
        if not is_outlier.any():
            return None
        # RoPE turns a channel into its partner: half a head away, or in a few models its neighbour.
        outliers, channels = magnitudes * is_outlier, np.arange(size)
        paired = np.maximum(outliers, outliers[:, (channels + size // 2) % size])
        neighbours = outliers[:, np.minimum(channels ^ 1, size - 1)]
        # Intel's back ends take whole squares. The channels that are next in line fill the last.
        needed = size + upper_digits * int(np.count_nonzero(paired, axis=1).max())
        columns = min(round_up(needed, 16 * plain.format.pack), MAX_HEAD_SIZE)
        count = min((columns - size) // upper_digits, size)
        ranked = np.lexsort((-magnitudes, -neighbours, -paired), axis=1)[:, :count]
        return cls(plain, tuple(map(tuple, np.sort(ranked, axis=1).tolist())))

    @staticmethod
    def may_serve(plain: Geometry) -> bool:
        """A latent key is also a value, and no RoPE or bias comes after its norm."""
        return plain.format.quantised and not plain.v_in_k and plain.k_size + 2 <= MAX_HEAD_SIZE

    @property
    def stored(self) -> Geometry:
        upper_columns = len(self.channels[0]) * len(_upper_weights(self.plain))
        return replace(self.plain, k_size=self.plain.k_size + upper_columns)

    def table(self) -> np.ndarray:
        """digits.cl's Column, for [KV heads, stored columns]. A lowest digit has its channel's own place."""
        size, weights, channels = self.plain.k_size, _upper_weights(self.plain), np.array(self.channels)
        table = np.ones((self.plain.kv_heads, self.stored.k_size), _COLUMN)
        table["channel"][:, :size] = np.arange(size)
        table["channel"][:, size:] = np.tile(channels, len(weights))
        table["weight"][:, size:] = np.repeat(weights, channels.shape[1])
        table["top_weight"][:, size:] = _TOP_WEIGHT
        np.put_along_axis(table["top_weight"], channels, _TOP_WEIGHT, axis=1)
        return table

    def defines(self) -> Defines:
        return {
            "CHANNELS": self.plain.k_size,
            "GROUP": self.plain.group,
            "TOP_WEIGHT": _TOP_WEIGHT,
            "BASE": _upper_weights(self.plain)[0],
        }

    def join(self, stored: np.ndarray) -> np.ndarray:
        """Keys of [tokens, KV heads * size], from their digits."""
        table, size = self.table(), self.plain.k_size
        places = (table["channel"] + size * np.arange(len(table))[:, None]).ravel()
        keys = np.zeros((len(stored), len(table) * size), np.float32)
        np.add.at(keys.T, places, (stored.astype(np.float32) * table["weight"].ravel()).T)
        return keys.astype(stored.dtype)


def _upper_weights(geometry: Geometry) -> tuple[int, ...]:
    """What one digit leaves over must fit the next. Only 8-bit integers are fine enough for two."""
    return (_TOP_WEIGHT,) if geometry.format.name == "u8" else (8, _TOP_WEIGHT)
