"""A faulty model file gets a located error, and never anything else."""

import random
import re
from pathlib import Path

import pytest

from convgen import Error
from convgen.language import limits, parse_model, read_model
from convgen.report.summary import summary_lines
from tests.fuzz.mutants import ASKED, FIRST_SEED
from tests.layer_cases import LAYER_ROWS

MODELS = sorted((Path(__file__).parents[2] / "models").glob("*.net"))
LOCATED = re.compile(r"model\.net:(\d+):(\d+): .+\n +\1 \| .*\n +\| +\^+\n  hint: .+")

# What follows `input 4x8x8` on the next line, with `@` where the error points, and words that it must hold.
MISTAKES = [
    ("@rleu", "did you mean `relu`"),
    ("conv 4 3 @strid=2", "did you mean `stride`"),
    ("conv 4 3 pad=@smae", "did you mean `same`"),
    ("conv 4 3 bias=@flase", "did you mean `false`"),
    ("let width = 4; conv @widht 3", "did you mean `width`"),
    ("let width = 4; conv (2 * @widht) 3", "did you mean `width`"),
    ("skip: relu; add @skpi", "did you mean `skip`"),
    ("block basic { relu }; @basci", "did you mean `basic`"),
    ("block b(stride) { relu }; b @strde=2", "did you mean `stride`"),
    ("train { @epoch 3 }", "did you mean `epochs`"),
    ("train { optimizer @adma }", "did you mean `adam`"),
    ("train { optimizer sgd @momentun=0.9 }", "did you mean `momentum`"),
    ("flatten; @Linear 3", "did you mean `dense`"),
    ("conv 4 3 init=@kaiming", "did you mean `he`"),
    ("conv 4 3 @activation=relu", "write `; relu`"),
    ("conv 4 3 @stride 2", "write `stride=`"),
    ('conv 4 3 pad=@"same"', "leave out the quotes"),
    ("conv 4 (3@, 3)", "`3x5` or `[3, 5]`"),
    ("let k = 3; conv 4 @kxk", "`[3, k]`"),
    ("train { @lr 0.1 }", "`optimizer sgd lr="),
    ("train { data my@-data }", "double quotes"),
    (f"train {{ seed @{2**64} }}", "below 2**64"),
    ("block unused(act) { act; a: @rleu }", "did you mean `relu`"),
    ("repeat 0 { @rleu }", "did you mean `relu`"),
    ("conv 4 3 pad=1 @PAD=2", "`pad` is given twice"),
    ("conv 4 3 @kernel=3", "`kernel` is given twice"),
    ("train { batch 1; @batch 2 }", "set twice"),
    ("let a = 1; @a: relu", "defined twice"),
    ("a: relu; block @a { relu }", "defined twice"),
    ("block b(x, @x) { relu }; b 1", "defined twice"),
    ("let @Relu = 1", "hide the layer `relu`"),
    ("@in: relu", "hide the keyword"),
    ("@train: relu", "is a keyword"),
    ("@conv 4", "needs its `kernel`"),
    ("conv 4 3 @relu", "`;` or a newline"),
    ("conv 4 pad=1 @3", "follows an option"),
    ("conv @(7 / 2) 3", "`//`"),
    ("conv @2.5 3", "whole number"),
    ("conv @true 3", "whole number"),
    ("conv @0 3", "from 1 up"),
    ("dropout @1.5", "from 0 to 1"),
    ("conv 4 @3x3x3", "is 2-D"),
    ("reshape 4x64; conv 4 3 @pad=[1, 2]", "[[left, right]]"),
    ("conv 6 3 @groups=4", "must divide"),
    ("@conv 4 3 dilation=5 pad=1", "dilated to 11x11, is larger than its 4x8x8 input, padded to 10x10"),
    ("maxpool 2 @pad=2", "below its size"),
    ("deconv 4 3 stride=2 @output_pad=2", "below the stride"),
    ("deconv 4 3 @pad=5", "cuts 10 pixels"),
    ("filter @[[1, 2], [3]]", "differ in length"),
    ("reshape 4x64; filter @sobel_y", "is 1-D"),
    ("@dense 4", "`flatten`"),
    ("flatten; @conv 4 1", "flat"),
    ("reshape @4x9x8", "multiply to 256"),
    ("groupnorm @3", "do not divide"),
    ("pixel_shuffle @3", "no multiple of 9"),
    ("crop @9", "larger"),
    ("@upsample", "either a factor or `like=`"),
    ("a: relu; maxpool 2; @add a", "cannot add 4x4x4 (from maxpool1) and 4x8x8 (from a)"),
    ("a: relu; conv 2 1; @mul a", "1x1 `conv`"),
    ("a: relu; conv 2 1; @map (x - a)", "cannot combine 2x8x8 (from conv1) and 4x8x8 (from a)"),
    ("map (x * @sigmod(x))", "did you mean `sigmoid`"),
    ("map (@max(x))", "takes 2 values, not 1"),
    ("skip: relu; map (x + @skpi)", "did you mean `skip`"),
    ("map (x - @target)", "this formula has `x`"),
    ("map @(2 + 3)", "is a constant"),
    ("map (x @// 2)", "no gradient"),
    ("map (1 + @x / 0)", "division by zero"),
    ("map (x + @log(0))", "no real number"),
    ('map (x + @"a")', "is no number"),
    ("map (0 < x @< 1)", "do not chain"),
    ("map (x @^ 2)", "a power is `**`"),
    ("map (where(x @= 0, 1, x))", "`==`"),
    ("map @abs(x)", "a call goes in parentheses"),
    ("map x @> 0", "parentheses"),
    ("a: relu; scale (2 * @a)", "is no number"),
    ("train { loss (@x - target) }", "`prediction` and `target`"),
    ("train { loss @(prediction ** 2) }", "has no `target`"),
    ("a: relu; conv 1 1; train { loss @(prediction * a - target) }", "larger than the 1x8x8 output"),
    ("train { loss cross_entropy @weights=[1, 2] }", "2 weights for 4 classes"),
    ("flatten; train { @loss dice }", "compares maps"),
    ("train { loss focal @alpha=0.3 }", "is for a sigmoid"),
    ("train { @loss contrastive }", "one distance"),
    ("@relu lr_scale=2", "has no weights"),
    ("conv 4 3 lr_scale=@-1", "from 0 up"),
    ("train { ema @1 }", "below 1"),
    ("train { monitor @val_los }", "did you mean `val_loss`"),
    ("train { @augment hue }", "needs RGB"),
    ("shared block b { @conv 2 1 }; b; b", "needs a trainable 2x2x1x1 weight, unlike the first"),
    ("shared block b(k) { @conv 4 1 bias=k }; b true; b false", "lacks some of the weights"),
    ("shared block b { @conv 4 1 }; b; b lr_scale=2", "another kind or `lr_scale`"),
    ("@shard block b { relu }", "did you mean `shared`"),
    ("relu; @whiten 2", "must follow `input`"),
    ("train { @tta flip depth }", "no depth axis"),
    ("train { tta flip @shift=1 }", "cannot shift"),
    ("reshape 4x64; train { @tta flip }", "cannot flip"),
    ("train { loss mse; @loss cross_entropy }", "take different targets"),
    ("train { loss mse; loss focal @alpha=0.1 }", "is for a sigmoid"),
    ("train { loss mse weight=@-1 }", "from 0 up"),
    ("slice 0 @5", "has no channel 5"),
    ("@slice 2 2", "is empty"),
    ("shuffle @3", "do not divide"),
    ("pad @8 mode=reflect", "at most 7"),
    ("pixel_unshuffle @3", "no multiple of 3x3"),
    ("permute @[0, 1]", "axes 0 to 2"),
    ("upsample @0.1", "leaves no pixel"),
    ("a: relu; flatten; @concat a", "cannot concatenate"),
    ("block b { a: relu }; b; add @a", "unknown label"),
    ("repeat 2 { a: relu }; from @a", "unknown label"),
    ("add @in", "in no block"),
    ("let n = 3; @n", "not a layer"),
    ("conv 4 3 init=he @std=0.1", "goes with `normal`"),
    ("conv @(1 / 0) 3", "division by zero"),
    ("scale @((-1) ** 0.5)", "no real number"),
    ("conv 4 @3xk", "`[3, k]`"),
    ("conv 4 @* 2 3", "parentheses"),
    ("conv 4@, 3", "spaces between"),
    ("conv 4 @(3\nrelu", "never closed"),
    ("filter [1 @-1]", "commas"),
    ("repeat 2 @{ relu", "never closed"),
    ('train { data @"x }', "no end"),
    ("train { data @\N{LEFT DOUBLE QUOTATION MARK}x }", "straight double quotes"),
    ("relu@\N{ZERO WIDTH SPACE}", "ZERO WIDTH SPACE"),
    ("train { batch @= 3 }", "`batch 32`"),
    ("train { }; @train { }", "keep one"),
    ("train { precision @float16 }", "bfloat16"),
    ("train { optimizer sgd @nesterov=true }", "needs momentum"),
    ("train { @normalize imagenet }", "for 3 channels, but the input has 4"),
    ("conv 1 1; train { @loss cross_entropy }", "an output for each class"),
]

PAST_A_LIMIT = {
    "own call": ("block b { relu; b }; b", "calls itself"),
    "mutual calls": ("block a { b }; block b { a }; a", "calls itself"),
    "calls that count": ("block b(n) { b (n + 1) }; b 0", "32 levels"),
    "huge repeat": ("repeat 1000000000 { }", "100,000"),
    "nested repeats": ("repeat 9999 { repeat 9999 { repeat 9999 { } } }", "100,000"),
    "doubling blocks": (
        "".join(f"block b{i} {{ b{i + 1}; b{i + 1} }};" for i in range(30)) + "block b30 {}; b0",
        "100,000",
    ),
    "layers": ("repeat 6000 { relu }", "5,000 layers"),
    "brackets": ("scale " + "(" * 5000, "32 levels"),
    "operators": ("scale (1" + "+1" * 5000 + ")", "100 operators"),
    "formula": (f"map ({'+'.join(['x * x * x'] * 40)})", "100 operators"),
    "calls": ("map (" + "abs(" * 5000, "32 levels"),
    "signs": ("scale (" + "-" * 5000 + "1)", "100 operators"),
    "arguments": ("a: relu; add" + " a" * 5000, "128 arguments"),
    "lists": ("let a = [1]; let b = [a, a]; let c = [b, b]", "three levels"),
    "long lists": (f'let s = "{"x" * 500_000}"; conv [{"s," * 20_000}] 3', "whole number"),
    "powers": ("scale (9 ** 9 ** 9)", "too large"),
    "digits": ("scale " + "9" * 5000, "too large"),
    "name": ("a" * 5000 + ": relu", "100 letters"),
    "tokens": (";" * (limits.TOKENS + 1), "100,000"),
    "file": ("#" * limits.FILE_BYTES, "1,000,000 bytes"),
    "output": ("conv 40000000 1", "2,147,483,647"),
    "weights": ("flatten; dense 10000000", "2,147,483,647"),
    "padding": ("conv 1 1 pad=100000 stride=100000", "2,147,483,647"),
    "sparse padding": ("conv 1 3 pad=10000 stride=10000", "1,000,000 pixels"),
    "dilation": ("conv 1 3 dilation=5000 pad=same", "1,000,000 pixels"),
    "cropping": ("deconv 1 3 dilation=5000 pad=5000", "1,000,000 pixels"),
    "kernel": ("conv 1 1x70000 pad=same", "65,536"),
    "stride": ("deconv 1 2 stride=1x20000", "16,384"),
    "tables": ("upsample 1x3000000", "2,000,000"),
}


def error_of(text, **options):
    with pytest.raises(Error) as caught:
        parse_model(text, "model.net", **options)
    return str(caught.value)


@pytest.mark.parametrize(("marked", "words"), MISTAKES)
def test_mistakes(marked, words):
    message = error_of(f"input 4x8x8\n{marked.replace('@', '')}")
    assert LOCATED.match(message).groups() == ("2", str(marked.index("@") + 1))
    assert words in message


@pytest.mark.parametrize("text", ["", "# nothing\n", "relu", "from a", "let a = channels"])
def test_a_model_must_begin_with_input(text):
    assert re.match(r"model\.net:1:\d+: .*(`input|unknown label)", error_of(text), re.DOTALL)


@pytest.mark.parametrize(("shape", "meant"), [("32x32x3", "3x32x32"), ("28x28", "1x28x28")])
def test_an_input_in_another_layout_is_pointed_out(shape, meant):
    assert f"`input {meant}`" in error_of(f"input {shape}; conv 6 5x5")


def test_a_long_seed_is_not_rounded():
    assert parse_model("input 3", "model.net", overrides={"seed": 2**64 - 1}).settings.seed == 2**64 - 1


def test_an_error_shows_the_shapes_and_calls_that_led_to_it():
    message = error_of("input 1x8x8\nblock b(k) {\n  conv 4 k; maxpool 2\n}\nrepeat 3 { b 3 }")
    shown = (Path(__file__).parents[2] / "docs" / "language.md").read_text(encoding="utf-8")
    assert f"```\n{message.replace('model.net', 'small.net')}\n```" in shown


def test_an_error_shows_no_control_characters_and_little_of_a_long_line():
    message = error_of("input 3; " + "relu; " * 500 + "rleu # \x1b[2J" + "x" * 500)
    assert "\x1b" not in message
    assert len(message) < 400


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"lets": {"widht": 3}}, "did you mean `width`"),
        ({"lets": {"width": "3; relu"}}, "more than one value"),
        ({"lets": {"width": 2.5}}, "not `2.5`"),
        ({"overrides": {"batch": 0}}, "`batch` must be a whole number from 1 up, not `0`"),
        ({"overrides": {"batch": True}}, "not `true`"),
        ({"overrides": {"clip": float("nan")}}, "not `nan`"),
        ({"overrides": {"optimizer": "sgd rl=0.1"}}, "no option `rl`"),
    ],
)
def test_overrides_are_checked_like_the_file(options, words):
    assert words in error_of("let width = 2; input width", **options)


@pytest.mark.parametrize(("name", "words"), [("absent.net", "No such file"), (".", "Is a directory")])
def test_a_file_that_cannot_be_read(name, words, tmp_path):
    with pytest.raises(Error, match=words):
        read_model(tmp_path / name)


@pytest.mark.parametrize("case", PAST_A_LIMIT)
def test_limits(case):
    text, words = PAST_A_LIMIT[case]
    message = error_of(f"input 4x8x8\n{text}")
    assert LOCATED.match(message)
    assert words in message


def test_mangled_models_give_only_located_errors():
    texts = [path.read_text() for path in MODELS]
    texts += [f"input {shape}\nblock b {{ {row} }}\nb" for shape, rows in LAYER_ROWS.items() for row in rows]
    texts += [f"input 4x8x8\n{marked.replace('@', '')}" for marked, _ in MISTAKES]
    samples = [re.findall(r"\s+|[\w.]+|.", re.sub("#.*", "", text)) for text in texts]
    words = sorted({word for sample in samples for word in sample})
    odd = [*"\0\t\r\x0c\"'\\é\u0301٣²{}[]():;=,", "0", "-1", "1e308", "1e-320", "2147483647", "[]", "0x0", " as ", "**"]
    generator, accepted = random.Random(FIRST_SEED), 0
    mutants = ASKED or 2000
    for _ in range(mutants):
        parts = list(generator.choice(samples))
        for _ in range(generator.choice([1, 1, 2, 4])):
            at = generator.randrange(len(parts) + 1)
            parts[at : at + generator.choice([0, 1, 1, 3])] = [
                generator.choice(generator.choice([words, odd, parts, [""]]))
            ]
        text = "".join(parts)
        try:
            definition = parse_model(text, "model.net")
        except Error as error:
            assert LOCATED.match(str(error)), text
        else:
            assert "Parameters" in "".join(summary_lines(definition)), text
            accepted += 1
    assert 0.02 < accepted / mutants < 0.5
