"""What the kinds of a step's tokens do to a vision model's masks: an image's tokens see each other."""

from dataclasses import dataclass

import numpy as np

KINDS = (0, 1, 2, 3)  # those that are probed. Processors give them to text, images, video and sound


@dataclass(frozen=True)
class Images:
    """An image is a run of tokens of some kinds. In some layers, each of its tokens sees up to its end.

    The methods take a step's `kinds`, [batch, new], and `kept`, [batch, past + new] and False at padding.
    """

    kinds: tuple[int, ...]
    from_start: bool  # the model lays the kinds over its first tokens, even if those are cached
    longest: int  # no window is shorter, so none hides an image's start from its end
    layers: tuple[int, ...] = ()  # by their place in Rewrite.layers. The others stay causal

    def sees_ahead(self, kinds: np.ndarray, kept: np.ndarray) -> np.ndarray:
        """[batch, new]: how many later tokens each one sees."""
        _, ends = self._bounds(kinds, kept)
        total = kept.shape[1]
        return np.maximum(ends - 1 - np.arange(total - kinds.shape[1], total), 0)

    def problem(self, kinds: np.ndarray, kept: np.ndarray) -> str | None:
        """Why `sees_ahead` is not proved for this step, or None if it is."""
        if not np.isin(kinds, KINDS).all():
            return f"holds values other than {KINDS[0]} to {KINDS[-1]}"
        starts, ends = self._bounds(kinds, kept)
        if (longest := (ends - starts).max()) > self.longest:
            return f"has an image of {longest} tokens, which is more than {self.longest}"
        padding_before = np.pad(np.cumsum(~kept, axis=1), [(0, 0), (1, 0)])
        if (
            np.take_along_axis(padding_before, ends, 1) > np.take_along_axis(padding_before, starts, 1)
        ).any():
            return "has padding in an image"
        return None

    def cached_in_images(self, kinds: np.ndarray, kept: np.ndarray) -> np.ndarray:
        """[batch, past]: the tokens in the image of the first new one, which may see even their padding."""
        starts, _ = self._bounds(kinds, kept)
        return np.arange(kept.shape[1] - kinds.shape[1]) >= starts[:, :1]

    def _bounds(self, kinds: np.ndarray, kept: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each [batch, new]: where a token's image starts and ends. Text gets an end before its start."""
        new, total = kinds.shape[1], kept.shape[1]
        past, places = total - new, np.arange(total)
        in_image = np.pad(np.isin(kinds, self.kinds), [(0, 0), (0, past) if self.from_start else (past, 0)])
        starts = np.maximum.accumulate(np.where(in_image, 0, places + 1), axis=1)
        ends = np.minimum.accumulate(np.where(in_image, total, places)[:, ::-1], axis=1)[:, ::-1]
        return starts[:, past:], ends[:, past:]
