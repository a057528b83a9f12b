"""A transform codec for any basis: uniform scalar quantization, and one entropy model for each coefficient."""

from functools import cache
from typing import NamedTuple, Self

import torch
from torch import Tensor

from gender_torch.tensors.precision import full_precision

MAX_MAGNITUDE = (1 << 16) - 1  # of a quantization index
EXACT_MAGNITUDE_COUNT = 16  # larger magnitudes share a symbol with their neighbors, and add raw bits
SYMBOLS_PER_OCTAVE = 4
PSEUDOCOUNT = 0.1  # of every symbol, so that one that training did not see has a code
RATE_WEIGHT = 0.15  # λ in squared error + λ·step²·bits; high-rate theory gives ln(2)/6 = 0.116
TRAINING_ROUND_COUNT = 3
MAX_ORTHOGONAL_CORRELATION = 1e-4


class CodedSegments(NamedTuple):
    reconstruction: Tensor  # (segment_count, size)
    bit_counts: Tensor  # (segment_count,): code lengths under ideal arithmetic coding


@cache
def _build_symbol_tables() -> tuple[Tensor, Tensor]:
    """Return the symbol (MAX_MAGNITUDE + 1,) of each magnitude, and the raw bits (symbol_count,) after each symbol."""
    magnitudes = torch.arange(MAX_MAGNITUDE + 1, device="cpu")
    octaves = (magnitudes.double() / EXACT_MAGNITUDE_COUNT).clamp(min=1).log2()
    symbols = magnitudes.clamp(max=EXACT_MAGNITUDE_COUNT) + (SYMBOLS_PER_OCTAVE * octaves).long()
    raw_bit_counts = symbols.bincount().log2()
    raw_bit_counts[1:] += 1  # the sign
    return symbols, raw_bit_counts


class TransformCodec:
    """Codes float32 segments on the CPU in `basis` (size, size), which has one function per column.

    Rounding each coefficient separately would penalize functions that are not orthogonal. So with A = QR, coefficient
    i has the step `step`/|Rᵢᵢ|, and is rounded after the errors of the later ones are projected onto it (Babai's
    nearest-plane algorithm): the noise is then white, with the power step²/12, in every basis. A pass of coordinate
    descent follows. Every choice minimizes the squared error plus λ·step²·bits.

    Attributes:
        code_lengths: The bits (size, symbol_count) of each coefficient's symbols, including raw bits. `fit` sets them.
    """

    @full_precision()
    def __init__(self, basis: Tensor, step: float) -> None:
        orthogonal, triangular = torch.linalg.qr(basis.detach().cpu().double())
        diagonal = triangular.diagonal()
        self.rotation = (orthogonal * diagonal.sign()).float()
        self.lattice = (triangular * diagonal.sign()[:, None] / diagonal.abs()).float()  # with a diagonal of ones
        self.is_orthogonal = bool(self.lattice.triu(1).abs().max() < MAX_ORTHOGONAL_CORRELATION)
        self.step, self.code_lengths = step, torch.zeros(len(basis), len(_build_symbol_tables()[1]))

    def fit(self, segments: Tensor) -> Self:
        """Estimate the entropy models from the training `segments` (segment_count, size)."""
        symbol_table, raw_bit_counts = _build_symbol_tables()
        self.code_lengths.zero_()
        for _ in range(TRAINING_ROUND_COUNT):  # the first has no entropy model, and minimizes the error alone
            indices = self._quantize_segments(segments)
            symbols = symbol_table[indices.abs().long()]
            counts = torch.full_like(self.code_lengths, PSEUDOCOUNT).scatter_add_(1, symbols, torch.ones_like(indices))
            self.code_lengths = raw_bit_counts - (counts / counts.sum(1, keepdim=True)).log2()
        return self

    @full_precision()
    def code_segments(self, segments: Tensor) -> CodedSegments:
        """Encode and decode `segments` (segment_count, size)."""
        indices = self._quantize_segments(segments)
        bit_counts = self.code_lengths.gather(1, _build_symbol_tables()[0][indices.abs().long()]).sum(0)
        return CodedSegments(indices.T @ (self.step * self.rotation @ self.lattice).T, bit_counts)

    @full_precision()
    def _quantize_segments(self, segments: Tensor) -> Tensor:
        """Return the quantization indices (size, segment_count), as floats."""
        targets, lattice = self.rotation.T @ segments.T / self.step, self.lattice
        indices = torch.zeros_like(targets)
        for row in reversed(range(len(lattice))):
            centers = targets[row] - lattice[row, row + 1 :] @ indices[row + 1 :]
            indices[row] = self._select_indices(centers, row, 1)
        if self.is_orthogonal:  # its coefficients do not interact
            return indices
        gram = lattice.T @ lattice
        curvatures = gram.diagonal()[:, None]
        projections, couplings = lattice.T @ targets / curvatures, (gram / curvatures).fill_diagonal_(0)
        for row, curvature in enumerate(curvatures[:, 0].tolist()):  # more passes gain 0.01 dB on speech
            indices[row] = self._select_indices(projections[row] - couplings[row] @ indices, row, curvature)
        return indices

    def _select_indices(self, centers: Tensor, row: int, curvature: float) -> Tensor:
        """Return the integers k, next to `centers` or zero, that minimize `curvature`·(k − center)² + λ·bits(k)."""
        symbol_table, costs = _build_symbol_tables()[0], self.code_lengths[row] * (RATE_WEIGHT / curvature)
        magnitudes = centers.abs().clamp_(max=MAX_MAGNITUDE - 1)
        lower = magnitudes.long()
        fractions = magnitudes - lower
        lower_costs = costs.index_select(0, symbol_table.index_select(0, lower)).addcmul_(fractions, fractions)
        upper_costs = costs.index_select(0, symbol_table[1:].index_select(0, lower)).add_(fractions.sub_(1).square_())
        is_nonzero = torch.minimum(lower_costs, upper_costs) < magnitudes.square_().add_(costs[0])
        return lower.add_(upper_costs < lower_costs).mul_(is_nonzero).float().copysign_(centers)
