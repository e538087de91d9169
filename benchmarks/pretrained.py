"""Takes timm's pretrained ResNets through ONNX, and every file in models/ out and back, on the CPU target.

It needs timm, which downloads the weights. With --images it also fine-tunes three networks.
"""

import json
import subprocess
import sys
import time
import warnings
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import timm
import torch

import convgen
from benchmarks import MODELS
from benchmarks.options import new_parser
from tests.agreement import random_weights
from tests.onnx_tools import error_of, in_runtime

PRETRAINED = ("resnet18.a1_in1k", "resnet50.a1_in1k")
FINE_TUNED = ("mobilenetv3_small_100.lamb_in1k", "efficientnet_b0.ra_in1k", "resnet18.a1_in1k")
LIGHT = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light"


def command(*arguments):
    """Runs convgen as a user would, and gives the seconds that it took."""
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "convgen", *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def example_models(folder, threads):
    for path in sorted(MODELS.glob("*.net")):
        model, generator = convgen.compile(path, target="cpu", threads=threads, batch=2), np.random.default_rng(0)
        model.load(random_weights(model.definition, generator))
        x = generator.normal(size=(2, *model.definition.input_shape)).astype(np.float32)
        expected, file = model.predict(x), folder / f"{path.stem}.onnx"
        model.export(file)
        onnx.checker.check_model(file, full_check=True)
        command("import", file, "-o", folder / path.stem)
        again = convgen.load(folder / path.stem, target="cpu", threads=threads, batch=2).predict(x)
        errors = error_of(in_runtime(onnx.load(file), x), expected), error_of(again, expected)
        print(f"{path.stem}: ONNX Runtime {errors[0]:.1e}, imported again {errors[1]:.1e}", flush=True)
        yield max(errors) < 1e-4


def light_models(folder, threads):
    for name in ("resnet50", "squeezenet", "densenet121"):
        command("import", LIGHT / f"light_{name}.onnx", "-o", folder / f"light_{name}")
        x = np.linspace(0, 1, 3 * 224 * 224, endpoint=False).reshape(1, 3, 224, 224)  # as onnx's own runner makes it
        expected = onnx.numpy_helper.to_array(onnx.load_tensor(LIGHT / f"light_{name}_output_0.pb"))
        actual = convgen.load(folder / f"light_{name}", target="cpu", threads=threads, batch=1).predict(x)
        print(f"light {name}: {(error := error_of(actual, expected.reshape(1, -1))):.1e}", flush=True)
        yield error < 1e-3


def exported(module, file, size, dynamo, is_folded=False):
    with warnings.catch_warnings(action="ignore"):
        # Left alone, both exporters fold the batch norms into the convolutions.
        options = {"verbose": False} if dynamo else {"do_constant_folding": is_folded}
        torch.onnx.export(module, (torch.zeros(1, 3, size, size),), file, dynamo=dynamo, **options)
    return file


def pretrained_models(folder, threads):
    x = torch.randn(2, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    for name in PRETRAINED:
        module = timm.create_model(name, pretrained=True).eval()
        expected = module(x).detach().numpy()
        for exporter in ("TorchScript", "dynamo"):
            result = folder / f"{name}-{exporter}"
            importing = command("import", exported(module, f"{result}.onnx", 224, exporter == "dynamo"), "-o", result)
            exporting = command("export", result, "-o", folder / "again.onnx")
            model = convgen.load(result, target="cpu", threads=threads, batch=2)
            error = np.abs(model.predict(x.numpy()) - expected).max()
            lines = model.definition.text.count("\n")
            times = f"import {importing:.2f} s, export {exporting:.2f} s"
            print(f"{name} by {exporter}: logits within {error:.1e}, {lines} lines, {times}", flush=True)
            yield error < 1e-3


def fine_tuning(folder, threads, images, size, epochs):
    """With the settings that `import` writes."""
    classes = sum(path.is_dir() for path in (images / "train").iterdir())
    for name, is_folded in product(FINE_TUNED, (False, True)):
        base = folder / f"{name}-{'folded' if is_folded else 'norms'}"
        module = timm.create_model(name, pretrained=True).eval()
        command("import", exported(module, f"{base}.onnx", size, False, is_folded), "-o", base, "--normalize=imagenet")
        options = {
            "data": images,
            "set": f"classes={classes}",
            "epochs": epochs,
            "threads": threads,
            "out": base / "run",
        }
        command("train", base / "model.net", "-o", base / "build", *(f"--{k}={v}" for k, v in options.items()))
        history = [json.loads(line) for line in (base / "run" / "metrics.jsonl").read_text().splitlines()]
        accuracies = ", ".join(f"{epoch['val_accuracy']:.0%}" for epoch in history)
        print(f"{base.name}, fine-tuned at {size}x{size}: {accuracies}", flush=True)
        yield history[-1]["val_accuracy"] > 2 / classes


def main():
    parser = new_parser(__doc__)
    checks = {"examples": example_models, "light": light_models, "pretrained": pretrained_models}
    parser.add_argument("--only", nargs="*", choices=checks, default=checks)
    parser.add_argument("--images", type=Path, help="has train/ and test/, with a folder for each class")
    parser.add_argument("--size", type=int, default=96, help="of the images in fine-tuning")
    parser.add_argument("--epochs", type=int, default=10)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    with TemporaryDirectory() as folder:
        shared = Path(folder), options.threads
        results = [result for name in options.only for result in checks[name](*shared)]
        results += fine_tuning(*shared, options.images, options.size, options.epochs) if options.images else []
    print(f"{sum(results)} of {len(results)} checks pass")
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
