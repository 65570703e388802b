"""Encoders' attention and the rows of images, on any backend. torch's attention is the oracle."""

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

from minivllm.kernels.cache_spec import MAX_DISTANCE, AttentionSpec, EncoderAttentionSpec, Rope
from tests.support.kernels import run_steps

TABLE_ROWS = 97
AXES = (0, 1, 2, 0, 1)  # of the rope's frequencies, for heads of 10


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def rows_of(table, sequence, length):
    """The rows that `run_steps` gives a sequence."""
    return table[(torch.arange(length) + 29 * sequence) % len(table)].double()


def rotated(heads, angles):
    """`heads` is [head, position, size]."""
    turned = torch.complex(*heads.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([turned.real, turned.imag], -1)


class Encoder:
    def __init__(self, heads, size, reach=0, rope=False, bias=False, dtype=torch.float32):
        self.spec = EncoderAttentionSpec(heads, size, size**-0.5, reach)
        self.table = random(TABLE_ROWS, 3 * heads * size).to(dtype)
        self.rope = Rope(tuple((random(size // 2) / 9).tolist()), 1) if rope else None
        self.bias = random(heads, 2 * MAX_DISTANCE + 1) if bias else None

    def run(self, backend, lengths, run_steps=run_steps):
        """One step, with a sequence of each length."""
        ops = backend.ops
        rope = ops.load_vector(self.rope.table(max(lengths))) if self.rope else None
        bias = None if self.bias is None else ops.load_vector(self.bias)

        def attend(batch, x):
            return ops.encoder_attention(batch, x, self.spec, rope, bias)

        return run_steps(backend, self.table, attend, [lengths], [])

    def expected(self, lengths):
        return torch.cat([self._alone(*each) for each in enumerate(lengths)])

    def _alone(self, sequence, length):
        spec, positions = self.spec, torch.arange(length)
        rows = rows_of(self.table, sequence, length)
        q, k, v = rows.view(length, 3, spec.heads, spec.head_size).permute(1, 2, 0, 3)
        if self.rope:
            angles = torch.outer(positions, torch.tensor(self.rope.frequencies)).double()
            q, k = rotated(q, angles), rotated(k, angles)
        distance = positions[None] - positions[:, None]
        mask = torch.where(distance.abs() > (spec.reach or length), -torch.inf, 0).double()
        if self.bias is not None:
            mask = mask + self.bias[:, distance.clamp(-MAX_DISTANCE, MAX_DISTANCE) + MAX_DISTANCE]
        return scaled_dot_product_attention(q, k, v, mask).transpose(0, 1).flatten(1)


class Picture:
    """Sequence 1 has an image of 5 by 8 tokens from position 30. Sequence 0 is only text."""

    START, END, LENGTH = 30, 70, 75

    def __init__(self, window):
        rope = Rope(tuple((random(len(AXES)) / 3).tolist()), 1)
        self.spec = AttentionSpec(0, 6, 2, 10, 0.3, window, rope=rope, rope_axes=AXES)
        self.table, self.vectors = random(TABLE_ROWS, 100), random(40, 100)
        self.grid = self.START + np.indices((1, 5, 8), np.int32).reshape(3, -1)
        self.shift = self.START + 8 - self.END

    def run(self, backend, steps, run_steps=run_steps):
        """Return each sequence's rows."""
        ops = backend.ops

        def attend(batch, x):
            return ops.attention(batch, ops.merge_embeddings(batch, x), self.spec)

        rows = run_steps(backend, self.table, attend, steps, [self.spec], self._describe)
        owners = torch.tensor([i for step in steps for i, n in enumerate(step) for _ in range(n)])
        return rows[owners == 0], rows[owners == 1]

    def expected(self):
        positions, image = torch.arange(self.LENGTH), slice(self.START, self.END)
        rows, axes = rows_of(self.table, 1, self.LENGTH), positions.repeat(3, 1)
        rows[image], axes[:, image] = self.vectors, torch.tensor(self.grid)
        axes[:, self.END :] += self.shift
        angles = (axes[list(AXES)].T * torch.tensor(self.spec.rope.frequencies)).double()
        q, k, v = rows.view(self.LENGTH, -1, 10).transpose(0, 1).split([6, 2, 2])
        mask = positions[None] <= positions[:, None]
        mask[image, image] = True
        mask &= positions[None] > positions[:, None] - (self.spec.window or self.LENGTH)
        q, k = rotated(q, angles), rotated(k, angles)
        mixed = scaled_dot_product_attention(q, k, v, mask, scale=0.3, enable_gqa=True)
        return mixed.transpose(0, 1).flatten(1)

    def _describe(self, batch, sequence, start, count):
        if sequence == 1 and start >= self.END:
            batch.shift_rope(self.shift)
        elif sequence == 1 and start + count > self.START:
            batch.give_embeddings(self.START, self.vectors.numpy())
            batch.see_each_other(self.START, len(self.vectors))
            batch.set_rope_positions(self.START, self.grid)
            later = np.arange(self.END, start + count) + self.shift
            batch.set_rope_positions(self.END, np.tile(later, (3, 1)))
