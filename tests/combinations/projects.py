"""A tiny model with any of the kinds and settings in docs/combinations.md, its data, and its run."""

import json
import shutil
from functools import cached_property

import numpy as np
import torch
from safetensors.numpy import save_file
from torch import nn

import convgen
from convgen.graph.named import for_each
from tests import command_line
from tests.combinations.samples import COUNT, HOP, RATE, Samples
from tests.distributed.test_ranks import ending_of, launch

BATCH, LEARNING_RATE, EPOCHS = 8, 0.02, 4
NEW_ROWS = np.array([0, 1, 2, 3, 5, 6, 7, 8])  # in the order of their classes, as folders have them
SETTINGS = {
    "bfloat16": {"precision": "bfloat16"},
    "CUDA": {"target": "cuda"},
    "ema": {"ema": "0.6"},
    "accumulate": {"accumulate": 2},
    "mixup": {"augment": "mixup"},
    "tta": {"tta": "flip"},
}
KINDS = {
    "classifier",
    "map",
    "inputs",
    "outputs",
    "shared",
    "formulas",
    "3-D",
    "detector",
    "sound",
    "log",
    "causal",
    "int8",
}
TRAITS = {*KINDS, "pretrained", "ONNX", "from_torch", "MPI", *SETTINGS}  # what changes a project
NO_NORMS = "no norms"  # for comparisons with MPI, whose ranks have statistics of their own


def command(*arguments):
    """What it prints. A refusal is raised, as the Python API's are."""
    result = command_line.run(*arguments)
    if result.status == 2:
        raise convgen.Error(result.err)
    assert result.status == 0, result.out + result.err
    return result.out


def as_torch(x):
    return for_each(lambda each: torch.from_numpy(np.float32(each)), x)


def logged(run):
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [{name: value for name, value in line.items() if "second" not in name} for line in lines]


class InPyTorch(nn.Module):
    """The network of `Project.text`, as a PyTorch user would write it."""

    def __init__(self, project):
        super().__init__()
        channels, *size = project.samples.shape
        conv, norm = (getattr(nn, f"{kind}{len(size)}d") for kind in ("Conv", "BatchNorm"))
        self.traits, self.padding = project.traits, (2, 0) if "causal" in project else (1, 1) * len(size)
        self.stem, self.conv = conv(channels, 4, 1), conv(4, 4, 3, bias=False)
        self.norm = nn.Identity() if NO_NORMS in project else norm(4)
        self.gate, self.place = nn.Linear(2, 4), nn.Linear(4, 1)
        self.head = conv(4, 2, 1) if "map" in project else nn.Linear(4, 2)

    def unit(self, x):
        x = self.norm(self.conv(nn.functional.pad(x, self.padding)))
        return x * torch.sigmoid(2 * x) if "formulas" in self.traits else x.relu()

    def forward(self, signal, extra=None):
        x, axes = self.unit(self.stem(signal)), tuple(range(2, signal.ndim))
        if extra is not None:
            x = x * self.gate(extra).sigmoid().view(-1, 4, *[1] * len(axes))
        x = self.unit(x) if "shared" in self.traits else x
        found = self.head(x if "map" in self.traits else x.mean(axes)).softmax(1)
        return {"found": found, "place": self.place(x.mean(axes))} if "outputs" in self.traits else found


class Projects:
    """Makes each project once."""

    def __init__(self, folder):
        self.folder, self._made = folder, {}

    def __call__(self, traits):
        if (traits := frozenset({*traits, *[NO_NORMS] * ("MPI" in traits)} - {"classifier"})) not in self._made:
            self._made[traits] = Project(self, self.folder / str(len(self._made)), traits)
        return self._made[traits]


class Project:
    def __init__(self, projects, folder, traits):
        self.projects, self.folder, self.traits = projects, folder, traits
        self._passed = set()
        folder.mkdir()

    def passed(self, check):
        """Runs each check once, however many cells have it."""
        if check not in self._passed:
            check(self)
            self._passed.add(check)

    def __contains__(self, trait):
        return trait in self.traits

    def without(self, *traits):
        return self.projects(self.traits - {*traits})

    @property
    def on_one_cpu(self):
        """Quicker to train. The checks of MPI and CUDA hold this project's run to that one's."""
        return self.without("MPI", "CUDA")

    @cached_property
    def samples(self):
        target = "boxes" if "detector" in self else "mask" if "map" in self else "classes"
        shape, medium = (3, 6, 16), "images"
        if "3-D" in self:
            shape, medium = (1, 5, 6, 8), "volumes"
        elif {"sound", "log", "causal"} & self.traits and target != "boxes":
            shape, medium = (2, 16), "arrays"
        if "sound" in self:
            shape = shape if "3-D" in self else (1, 16 * HOP)
            medium = "sound" if target == "classes" else "arrays"
        if medium == "volumes" and {"inputs", "outputs"} & self.traits:
            medium = "arrays"
        medium = "log" if "log" in self else medium
        return Samples(shape, medium, target, "sound" in self, "inputs" in self, "outputs" in self)

    @cached_property
    def data(self):
        return self.samples.write(self.folder / "data", np.arange(COUNT))[0]

    @cached_property
    def new_files(self):
        """For `predict`: those of NEW_ROWS."""
        return self.samples.write(self.folder / "new", NEW_ROWS)[1]

    @property
    def x(self):
        return self.samples.x(NEW_ROWS)

    @property
    def y(self):
        return self.samples.y(NEW_ROWS)

    @cached_property
    def text(self):
        samples, norm = self.samples, "identity" if NO_NORMS in self else "batchnorm"
        pad = "same" if "causal" not in self else "valid" if samples.target == "classes" else "causal"
        activation = "map (x * sigmoid(2 * x))" if "formulas" in self else "relu"
        mel = f"melspectrogram 6 window={2 * HOP} hop={HOP} db=true"
        mel += f" pad={pad} top_db=none" if "causal" in self else " pad=causal"
        heads = {
            "classes": "global_avgpool; dense classes; softmax",
            "mask": "conv classes 1; softmax",
            "boxes": "maxpool 2; detect classes",
        }
        lines = [
            "let classes = auto(2)",
            f"{'shared ' * ('shared' in self)}block unit {{ conv 4 3 pad={pad} bias=false; {norm}; {activation} }}",
            f"signal: input {'x'.join(map(str, samples.shape))}" + f" rate={RATE}" * samples.is_sound,
            f"{mel}; levels: {'scale 0.03' if NO_NORMS in self else norm}" * samples.is_sound,
            "stem: conv 4 1; body: unit",
            "extra: input 2; dense 4; gate: sigmoid; from body; mul gate" * samples.has_extra,
            "features: unit" if "shared" in self else "features: identity",
            heads[samples.target],
            "output found; from features; global_avgpool; dense 1; output place" * samples.has_place,
        ]
        return "\n".join(filter(None, lines)) + "\n"

    @cached_property
    def settings(self):
        """For `convgen.compile`. They are options and not lines, so that they serve imported models too."""
        settings = {"target": "cpu", "threads": 1, "precision": "float32", "data": self.data, "batch": BATCH}
        settings |= {"epochs": EPOCHS, "optimizer": f"adam lr={LEARNING_RATE}", "schedule": "constant"}
        if "log" in self:
            settings["window"] = f"stride={self.samples.shape[-1]}"
        if "formulas" in self and self.samples.target != "boxes":
            settings["loss"] = "(abs(prediction - target) ** 1.5)" + " on=found" * self.samples.has_place
        if "pretrained" in self:
            settings |= {"weights": self._on_hub(), "freeze": "until=stem"}
        if "from_torch" in self:
            settings["weights"] = self.model_file.with_suffix(".safetensors")
        return settings | {name: value for each in self.traits for name, value in SETTINGS.get(each, {}).items()}

    def options(self, **changes):
        return [f"--{name}={value}" for name, value in (self.settings | changes).items()]

    @property
    def machine(self):
        return {name: self.settings[name] for name in ("target", "threads")}

    def command(self, *arguments):
        return command(*arguments, *(f"--{name}={value}" for name, value in self.machine.items()))

    @cached_property
    def own_file(self):
        (path := self.folder / "net.net").write_text(self.text)
        return path

    @cached_property
    def untrained(self):
        return convgen.compile(self.own_file, target="cpu", threads=1, batch=BATCH)

    @cached_property
    def backbone(self):
        tensors = self.untrained.tensors()
        return {name: abs(values) for name, values in tensors.items() if name.startswith(("levels.", "stem."))}

    def _on_hub(self):
        """In the cache that the tests give the hub's client."""
        repository, commit = self.projects.folder / "hub" / f"models--maker--{self.folder.name}", "0" * 40
        (snapshot := repository / "snapshots" / commit).mkdir(parents=True)
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text(commit)
        save_file(self.backbone, snapshot / "model.safetensors")
        (snapshot / "config.json").write_text("{}")
        return f"hf://maker/{self.folder.name}"

    @cached_property
    def module(self):
        torch.manual_seed(0)
        return InPyTorch(self).eval()

    @cached_property
    def model_file(self):
        """An imported model is the same network, by way of the other format."""
        if "from_torch" in self:
            model = convgen.from_torch(self.module, as_torch(self.x), target="cpu", threads=1)
            model.save(self.folder / "torch.safetensors")
            (path := self.folder / "torch.net").write_text(model.definition.text)
            return path
        if "ONNX" not in self:
            return self.own_file
        self.untrained.export(source := self.folder / "net.onnx")
        command("import", source, "-o", self.folder / "imported", "--overwrite")
        return self.folder / "imported/model.net"

    def train(self, name, *flags, **changes):
        run, options = self.folder / name, self.options(**changes)
        arguments = "train", self.model_file, "-o", self.folder / "build", "--out", run, *options, *flags
        if "--resume" not in flags:
            shutil.rmtree(run, ignore_errors=True)
        if "MPI" not in self:
            command(*arguments)
            return run
        module = "tests.combinations.stand_ins" if {"bfloat16", "CUDA"} & self.traits else "convgen"
        status, output = ending_of(launch("-m", module, *arguments))
        if status == 2:
            raise convgen.Error(output)
        assert (status, "in each of 2 ranks" in output) == (0, True), output
        return run

    @cached_property
    def run(self):
        return self.without("int8").run if "int8" in self else self.train("run")

    @cached_property
    def saved(self):
        """The folder of the model that the uses take."""
        if "int8" not in self:
            return self.run
        self.command("quantize", self.run, "-o", self.folder / "int8")
        return self.folder / "int8"

    def load(self):
        return convgen.load(self.saved, **self.machine)

    @cached_property
    def model(self):
        """For checks that change nothing."""
        return self.load()
