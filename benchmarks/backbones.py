"""The models in models/pretrained/ against timm: python -m benchmarks.backbones CIFAR

CIFAR has train/ and test/, with a folder of JPEG files for each class. It needs timm, and the hub or its cache.
`agreement` compares probabilities from the same files, with convgen in a process that cannot import PyTorch.
`fine_tuning` trains on 300 photos of five classes. Each side has a fresh process, and is timed from its start to its
last weights, with empty build caches. Both are then scored on the same test photos. The classes are the last five, as
the models' settings were chosen on the first five.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

from benchmarks import MODELS
from benchmarks.options import new_parser
from benchmarks.processes import in_fresh_process
from convgen.graph.network import Kind
from convgen.language import read_model
from convgen.training.transfer import with_own_names

BACKBONES = ("mobilenetv3_small", "efficientnet_b0", "resnet18", "resnet50")
CLASSES, TRAINED, TESTED = 5, 60, 200  # photos of each class
SIZES = ((32, 32), (500, 375), (333, 500), (2400, 1600))
ALLOWED = 0.01
HEAD_RATE = 8  # times the others'
_WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from convgen.cli import main; main()"


def command(folder, *arguments):
    words = [sys.executable, "-c", _WITHOUT_TORCH, *map(str, arguments)]
    paths = os.pathsep.join([str(MODELS.parent), os.environ.get("PYTHONPATH", "")])
    environment = {**os.environ, "CONVGEN_CACHE": str(folder / "cache"), "PYTHONPATH": paths}
    return subprocess.run(words, cwd=folder, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout


def timm_model(name, **options):
    """With the transform that its configuration states."""
    import timm

    repository = read_model(MODELS / "pretrained" / f"{name}.net").settings.weights.removeprefix("hf://timm/")
    module = timm.create_model(repository, pretrained=True, **options)
    return module, timm.data.create_transform(**timm.data.resolve_model_data_config(module))


def agreement(name, folder, options):
    import torch

    (folder / "files").mkdir()
    for number, kind in enumerate(sorted((options.cifar / "test").iterdir())):
        for size in SIZES:
            image = Image.open(min(kind.iterdir())).resize(size, Image.Resampling.LANCZOS)
            image.save(folder / "files" / f"{number}-{size[0]:04}.jpg", quality=90)
    files = sorted((folder / "files").iterdir())
    command(folder, "predict", MODELS / "pretrained" / f"{name}.net", *files, "-o", "scores.npy")
    module, transform = timm_model(name)
    with torch.no_grad():
        expected = module.eval()(torch.stack([transform(Image.open(file)) for file in files])).softmax(1)
    error = np.abs(np.load(folder / "scores.npy") - expected.numpy()).max()
    print(f"{name}: probabilities within {error:.1e} of timm's, on {len(files)} files", flush=True)
    return error <= ALLOWED


def in_pytorch(name, folder, options):
    """The model file's recipe, channels last, with the fused optimiser, on photos that are decoded once."""
    start = time.perf_counter()
    import torch
    from torch.nn import functional

    torch.set_num_threads(options.threads)
    torch.manual_seed(options.seed)
    definition = read_model(MODELS / "pretrained" / f"{name}.net")
    settings, trained = definition.settings, {each.name for each in definition.variables if each.kind is Kind.TRAINABLE}
    module, transform = timm_model(name, num_classes=CLASSES)
    module.to(memory_format=torch.channels_last).eval()  # which freezes the norms' statistics
    names = with_own_names(definition, module.state_dict())
    for own, parameter in zip(names, module.state_dict(keep_vars=True).values(), strict=True):
        parameter.requires_grad_(own in trained)
    head = module.get_classifier()
    for parameter in head.parameters():
        torch.nn.init.zeros_(parameter)
    body = [each for each in module.parameters() if each.requires_grad and each not in set(head.parameters())]

    def photos(part):
        pairs = [(file, at) for at, kind in enumerate(sorted((folder / part).iterdir())) for file in kind.iterdir()]
        return torch.stack([transform(Image.open(file)) for file, _ in pairs]), torch.tensor([at for _, at in pairs])

    (x, y), rate = photos("photos"), options.lr or settings.optimizer.rate
    steps = (epochs := options.epochs or settings.epochs) * -(-len(x) // settings.batch)
    optimizer = torch.optim.AdamW([{"params": body}, {"params": head.parameters()}], weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, [rate, HEAD_RATE * rate], steps, pct_start=0.15, cycle_momentum=False
    )
    for _ in range(epochs):
        for rows in torch.randperm(len(x)).split(settings.batch):
            batch = torch.where(torch.rand(len(rows), 1, 1, 1) < 0.5, x[rows].flip(3), x[rows])
            outputs = module(batch.contiguous(memory_format=torch.channels_last))
            optimizer.zero_grad()
            functional.cross_entropy(outputs, y[rows], label_smoothing=0.1).backward()
            optimizer.step()
            schedule.step()
    seconds, (x, y) = time.perf_counter() - start, photos("test")
    with torch.no_grad():
        chosen = torch.cat([module.eval()(batch).argmax(1) for batch in x.split(50)])
    return float((chosen == y).float().mean()), seconds


def fine_tuning(name, folder, options):
    for source, part, count in (("train", "photos", TRAINED), ("test", "test", TESTED)):
        for kind in sorted((options.cifar / source).iterdir())[-CLASSES:]:
            (folder / part / kind.name).mkdir(parents=True)
            for file in sorted(kind.iterdir())[:count]:
                shutil.copy(file, folder / part / kind.name)
    threads, seconds = f"--threads={options.threads}", []
    command(folder, "new", name)
    for _ in ("cold", "warm"):
        start = time.perf_counter()
        command(folder, "train", f"{name}.net", "--data=photos", f"--seed={options.seed}", "--target=cpu", threads)
        seconds.append(time.perf_counter() - start)
    accuracy = json.loads(command(folder, "evaluate", f"runs/{name}", "--data=test", "--json", threads))["accuracy"]
    theirs, their_seconds = in_fresh_process(in_pytorch, name, folder, options)
    own = f"{accuracy:.1%} in {seconds[0]:.1f} s, or {seconds[1]:.1f} s once it is built"
    print(f"{name}: convgen {own}; PyTorch {theirs:.1%} in {their_seconds:.1f} s", flush=True)
    return True


def main():
    parser = new_parser(__doc__)
    checks = {"agreement": agreement, "fine_tuning": fine_tuning}
    parser.add_argument("cifar", type=Path, metavar="CIFAR")
    parser.add_argument("--models", nargs="*", choices=BACKBONES, default=BACKBONES)
    parser.add_argument("--only", nargs="*", choices=checks, default=checks)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--lr", type=float, help="PyTorch's; default: the model file's")
    parser.add_argument("--epochs", type=int, help="likewise")
    options, results = parser.parse_args(), []
    for check in options.only:
        for name in options.models:
            with TemporaryDirectory() as folder:
                results.append(checks[check](name, Path(folder), options))
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
