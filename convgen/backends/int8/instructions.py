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
    tiles: tuple[tuple[int, int], ...]  # the pixels and vectors of filters that fit in the registers
    header: str = ""
    condition: str = ""
    lanes: int = 1
    group: int = 1
    term: str = "int8"  # the type of an input while it is multiplied. As uint8, it is 128 higher
    weight: str = "int8"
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


_SCALAR_TILES = ((1, 1), (1, 2), (1, 4), (2, 1), (3, 1))
VNNI = Instructions(
    "AVX-512 VNNI",
    header="vnni",
    condition="defined(__AVX512VNNI__) && defined(__AVX512BW__)",
    tiles=_fitting(30),
    lanes=16,
    group=4,
    term="uint8",
    has_short_dots=True,
)
AVX2 = Instructions(
    "AVX2",
    header="avx2",
    condition="defined(__AVX2__)",
    tiles=_fitting(14),
    lanes=8,
    group=2,
    term="int16",
    weight="int16",
    dots=1.5,
    has_short_dots=True,
)
NEON = Instructions("NEON", header="neon", condition="defined(__aarch64__)", tiles=_fitting(24), lanes=4, group=4)
HELIUM = Instructions(
    "Helium",
    header="helium",
    condition="defined(__ARM_FEATURE_MVE)",
    tiles=(*_SCALAR_TILES, (4, 1), (2, 2)),
    group=16,
    channel_lanes=8,
    unrolled=32,
)
DSP = Instructions(
    "Arm's DSP instructions",
    header="dsp",
    condition="defined(__ARM_FEATURE_SIMD32) && defined(__ARM_FEATURE_UNALIGNED) && defined(__thumb2__)",
    tiles=(*_SCALAR_TILES, (4, 1), (1, 6), (5, 1)),
    group=4,
    term="int16",
    weight_cost=3,
    channel_lanes=4,
    channel_weight="int16",
    unrolled=64,
)
PLAIN = Instructions("plain C", tiles=_SCALAR_TILES, term="uint8", weight_cost=2, unrolled=24)
_BY_MACRO = {"__AVX512VNNI__": VNNI, "__AVX2__": AVX2, "__aarch64__": NEON}
