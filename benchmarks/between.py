"""Times layers between two convolutions: python -m benchmarks.between [WORD ...]

The first table races PyTorch's faster layout. The second races a formula against the built-in layer that it spells.
Times are for both passes of all three layers. The convolutions are 1x1, so that they hide little. Words pick rows.
"""

from dataclasses import replace

from benchmarks import keep_freed_memory
from benchmarks.contenders import prepare_torch
from benchmarks.layers import passes_contenders
from benchmarks.options import new_parser
from benchmarks.timing import Table, lead, time_in_turns

BATCH, SHAPE = 8, "40x30x34"
LAYERS = (
    *("pad 2", "pad 2 mode=reflect", "pad 1 mode=replicate", "pad 1 mode=circular", "slice 4 28", "shuffle 4"),
    *("permute [0, 2, 1]", "permute [2, 1, 0]", "pixel_unshuffle 2", "instancenorm affine=true", "l2norm", "lrn 5"),
    *("reduce mean", "reduce max", "adaptive_avgpool 7", "upsample 1.5 mode=bilinear", "log_softmax", "mish"),
    *("softplus", "droppath 0.2", "dropout 0.2 per_channel=true", "reduce sum; sigmoid; mul first"),
    *("map (x + sin(2 * x) ** 2 / 2)", "map (abs(x) ** 1.5)"),
)
FORMULAS = {
    "relu": "where(x > 0, x, 0)",
    "leaky_relu": "max(x, 0.01 * x)",
    "elu": "where(x > 0, x, exp(x) - 1)",
    "sigmoid": "1 / (1 + exp(-x))",
    "silu": "x / (1 + exp(-x))",
    "gelu": "0.5 * x * (1 + erf(x / sqrt(2)))",
    "hardswish": "x * min(max(x + 3, 0), 6) / 6",
    "softplus": "log(1 + exp(x))",
    "mish": "x * tanh(softplus(x))",
}


def between(layer, threads):
    return passes_contenders(BATCH, SHAPE, threads, f"first: conv channels 1; {layer}; conv 40 1")


def against_layer(layer, threads):
    return [between(f"map ({FORMULAS[layer]})", threads)[0], replace(between(layer, threads)[0], name="layer")]


def main():
    parser = new_parser(__doc__)
    parser.add_argument("words", nargs="*", metavar="WORD", help="only rows whose layer has one of these")
    options = parser.parse_args()
    keep_freed_memory()
    prepare_torch(options.threads)
    for peer, layers, contenders in (("PyTorch", LAYERS, between), ("the layer", FORMULAS, against_layer)):
        table = Table(f"Against {peer}, {BATCH} of {SHAPE}, {options.threads} threads; microseconds", 1e6, width=34)
        for layer in layers:
            if any(word in layer for word in options.words or [""]):
                times = time_in_turns(contenders(layer, options.threads), rounds=3, seconds=0.02, pause=0.03)
                table.add(layer, lead(times), times)
        table.finish()


if __name__ == "__main__":
    main()
