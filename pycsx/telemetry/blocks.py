"""Batched decoding of blocks, which may belong to different streams."""

import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pycsx._core.arguments import NumPyArray
from pycsx.io import FileError
from pycsx.models import Model, Prepared
from pycsx.telemetry import entropy_coding, frames, version1
from pycsx.telemetry.container import DAMAGE_MESSAGE, Block, Header
from pycsx.telemetry.frame_model import NumPyModel, get_frame_model

BATCH_VALUES = 1 << 17  # small enough to stay in cache

type UnpackedPayload = Any  # the `Symbols` of the block's format version, or None if it is empty


def unpack_block(block: Block) -> UnpackedPayload:
    """Decode the entropy code of a block's payload."""
    try:
        if not (block.sample_count or block.payload):
            return None
        if not block.sample_count:
            raise ValueError("a block without samples has a payload")
        if block.header.version == 1:
            return version1.unpack_symbols(block)
        frame_format = block.header.frame_format
        return entropy_coding.unpack_symbols(block.payload, block.row_count, frame_format)
    except (ValueError, zlib.error) as error:
        raise FileError(f"{DAMAGE_MESSAGE}: at frame {block.first_frame}, {error}") from None


class BlockDecoder:
    def __init__(self, model: Model | Prepared) -> None:
        self._model = get_frame_model(model)

    def check_header(self, header: Header) -> None:
        """Raise unless `header` was written for this decoder's model."""
        model = self._model
        expected = model.fingerprint, model.frame_length, model.measurement_count
        is_same_basis = header.version == 1 or header.rotated == model.is_rotated
        if (header.model, header.frame, header.measurements) != expected or not is_same_basis:
            raise ValueError(
                f"it was encoded with another model: expected {model.fingerprint[:12]!r} as its "
                f"fingerprint, got {header.model[:12]!r}"
            )

    def decode(
        self, blocks: Sequence[Block], payloads: Sequence[UnpackedPayload] | None = None
    ) -> Iterator[NumPyArray]:
        """Yield each block's samples. `payloads` are the results of `unpack_block`, if known."""
        start, value_count = 0, 0
        for end, block in enumerate(blocks, 1):
            value_count += block.header.row_count * block.sample_count
            if value_count >= BATCH_VALUES or end == len(blocks):
                batch = blocks[start:end]
                parts = payloads[start:end] if payloads else list(map(unpack_block, batch))
                yield from self._decode_batch(batch, parts)
                start, value_count = end, 0

    def _decode_batch(
        self, blocks: Sequence[Block], parts: Sequence[UnpackedPayload]
    ) -> list[NumPyArray]:
        """Decode the blocks of each version and precision together."""
        if len(blocks) == 1 and parts[0] is not None:
            return self._decode_group(self._select_model(blocks[0].header), blocks, parts)
        outputs, groups = {}, dict[NumPyModel | None, list[int]]()
        for index, block in enumerate(blocks):
            if parts[index] is None:
                outputs[index] = np.empty(block.header.get_shape(0), block.header.dtype)
            else:
                groups.setdefault(self._select_model(block.header), []).append(index)
        for network, indices in groups.items():
            group = [blocks[i] for i in indices], [parts[i] for i in indices]
            outputs.update(zip(indices, self._decode_group(network, *group), strict=True))
        return [outputs[index] for index in range(len(blocks))]

    def _select_model(self, header: Header) -> NumPyModel | None:
        """Return None for version 1, which has its own rule."""
        return None if header.version == 1 else self._model.select_model(header.max_error)

    def _decode_group(
        self, network: NumPyModel | None, blocks: Sequence[Block], parts: Sequence[UnpackedPayload]
    ) -> list[NumPyArray]:
        if network is None:
            return version1.decode_frames(self._model, blocks, parts)
        return frames.decode_frames(self._model, network, blocks, parts)
