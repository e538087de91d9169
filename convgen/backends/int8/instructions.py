"""What plans need to know about a processor's integer instructions."""

from collections.abc import Container
from dataclasses import dataclass


@dataclass(frozen=True)
class Instructions:
    """One dot product multiplies `group` terms of a pixel by the weights of `lanes` filters.

    Its header in templates/backends/int8/instructions/ serves where the C expression `condition` holds. Elsewhere
    portable C does the same on the same packed weights.
    """

    name: str
    header: str
    condition: str
    lanes: int
    group: int
    term: str  # the type of an input while it is multiplied. As uint8, it is 128 higher
    weight: str
    tiles: tuple[tuple[int, int], ...]  # the pixels and vectors of filters that fit in the registers
    weight_cost: int = 1  # instructions that load one vector of weights
    channel_lanes: int = 1  # of a depthwise convolution
    channel_weight: str = "int8"
    unrolled: int = 1  # the most dot products in one turn of the inner loop
    dots: float = 2  # that a vector unit begins in a cycle
    has_short_dots: bool = False  # of int16 pairs, at the same rate

    @property
    def has_vectors(self) -> bool:
        return self.lanes > 1

    @property
    def vector_bytes(self) -> int:
        return 4 * self.lanes

    @property
    def term_offset(self) -> int:
        return 128 if self.term == "uint8" else 0

    @property
    def alignment(self) -> int:
        return self.vector_bytes

    @property
    def slack(self) -> int:
        """How far loads may reach past the last byte."""
        return self.vector_bytes if self.has_vectors else max(self.group, self.channel_lanes) - 1

    @staticmethod
    def from_macros(macros: Container[str]) -> "Instructions":
        """Those that a C compiler with these predefined macros builds for."""
        return next((each for macro, each in _BY_MACRO.items() if macro in macros), PLAIN)


def _fitting(registers: int) -> tuple[tuple[int, int], ...]:
    """Tiles whose sums and weights take so many vector registers at most."""
    return tuple((p, v) for p in range(1, 17) for v in range(1, 9) if (p + 1) * v <= registers)


_HAS_VNNI = "defined(__AVX512VNNI__) && defined(__AVX512BW__)"
_HAS_DSP = "defined(__ARM_FEATURE_SIMD32) && defined(__ARM_FEATURE_UNALIGNED) && defined(__thumb2__)"
VNNI = Instructions("AVX-512 VNNI", "vnni", _HAS_VNNI, 16, 4, "uint8", "int8", _fitting(30), has_short_dots=True)
AVX2 = Instructions(
    "AVX2", "avx2", "defined(__AVX2__)", 8, 2, "int16", "int16", _fitting(14), dots=1.5, has_short_dots=True
)
NEON = Instructions("NEON", "neon", "defined(__aarch64__)", 4, 4, "int8", "int8", _fitting(24))
_SCALAR_TILES = ((1, 1), (1, 2), (1, 4), (2, 1), (3, 1), (4, 1))
HELIUM = Instructions(
    "Helium", "helium", "defined(__ARM_FEATURE_MVE)", 1, 16, "int8", "int8", (*_SCALAR_TILES, (2, 2)), 1, 8, "int8", 32
)
DSP = Instructions(
    "Arm's DSP instructions",
    "dsp",
    _HAS_DSP,
    1,
    4,
    "int16",
    "int8",
    (*_SCALAR_TILES, (1, 6), (5, 1)),
    3,
    4,
    "int16",
    64,
)
PLAIN = Instructions("plain C", "", "", 1, 1, "uint8", "int8", _SCALAR_TILES[:-1], 2, 1, "int8", 24)
_BY_MACRO = {"__AVX512VNNI__": VNNI, "__AVX2__": AVX2, "__aarch64__": NEON}
