"""An unchanged PyTorch training loop with backend="convgen": python -m benchmarks.torch_compile [MODEL ...]

The peers are PyTorch's float32 modes: eager in each layout, and Inductor in the faster one. The optimiser is fused.
--timm takes ten of timm's models, or those named. --first-step times the first step instead, with empty caches.
"""

import copy
import itertools
import os
import time
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch
import torch.nn.functional as F

from benchmarks import keep_freed_memory
from benchmarks.cold_compile import CACHES
from benchmarks.contenders import EXACT, prepare_torch
from benchmarks.options import NETWORKS, model_path, models_parser
from benchmarks.problem import Problem, assert_agree
from benchmarks.processes import in_fresh_process
from benchmarks.timing import Contender, Table, lead, time_in_turns, trial
from tests.oracle import Twin, torch_loss

TIMM = (
    *("resnet34", "resnext26ts", "seresnet18", "densenet121", "regnety_004"),
    *("mobilenetv2_100", "efficientnet_b0", "ghostnet_100", "convnext_atto", "ese_vovnet19b_dw"),
)
TIMM_BATCH, TIMM_SIZE, TIMM_CLASSES = 16, 128, 10


class Logits(torch.nn.Module):
    """A model file's network as PyTorch users write it, without its last softmax."""

    def __init__(self, problem):
        super().__init__()
        self.twin = Twin(problem.definition, problem.weights)

    def forward(self, x):
        return self.twin(x, "softmax")


def case(name, options):
    """A module, its batches, and a loss that takes its output."""
    torch.manual_seed(0)
    if options.timm:
        import timm

        batch = options.batch or TIMM_BATCH
        batches = [
            (torch.randn(batch, 3, TIMM_SIZE, TIMM_SIZE), torch.randint(TIMM_CLASSES, (batch,))) for _ in range(4)
        ]
        return timm.create_model(name, num_classes=TIMM_CLASSES), batches, F.cross_entropy
    problem = Problem.chosen(model_path(name), options)
    batches, measure = [tuple(map(torch.from_numpy, batch)) for batch in problem.batches], torch_loss(problem.loss)
    return Logits(problem), batches, lambda output, y: measure(lambda *_: output, None, y)


def contender(module, batches, loss_of, backend=None, channels_last=False):
    layout = torch.channels_last if channels_last else torch.preserve_format
    module, turns = copy.deepcopy(module).to(memory_format=layout), itertools.cycle(batches)
    optimizer = torch.optim.SGD(module.parameters(), lr=0.01, momentum=0.9, fused=True)
    net = torch.compile(module, backend=backend) if backend else module

    def step():
        x, y = next(turns)
        optimizer.zero_grad()
        loss = loss_of(net(x.to(memory_format=layout)), y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return Contender((backend or "eager") + " channels-last" * channels_last, step, net)


def step_seconds(name, options):
    torch.compiler.reset()
    _, batches, _ = parts = case(name, options)
    own, *peers = contender(*parts, "convgen"), contender(*parts)
    losses = [(torch.manual_seed(0), float(each.step()))[1] for each in (own, *peers)]
    assert_agree(f"the losses of {name}", *losses, EXACT)
    peers += [contender(*parts, channels_last=True)] if batches[0][0].ndim == 4 else []
    if not options.no_inductor:
        peers.append(contender(*parts, "inductor", channels_last=min(peers, key=trial) is not peers[0]))
    return time_in_turns([own, *peers], options.rounds)


def first_step(name, backend, options):
    prepare_torch(options.threads)
    parts, start = case(name, options), time.perf_counter()
    contender(*parts, backend).step()
    return time.perf_counter() - start


def first_step_seconds(name, options):
    times = {}
    for backend in ("convgen", "inductor"):
        with TemporaryDirectory() as folder, patch.dict(os.environ, dict.fromkeys(CACHES, folder)):
            times[backend] = in_fresh_process(first_step, name, backend, options)
    return times


def main():
    parser = models_parser(__doc__, rounds=5)
    parser.add_argument("--timm", action="store_true", help="the models are timm's")
    parser.add_argument("--first-step", action="store_true")
    parser.add_argument("--no-inductor", action="store_true", help="leaves it out, as it is slow to start")
    options = parser.parse_args()
    keep_freed_memory()
    prepare_torch(options.threads)
    unit, scale = ("seconds to the end of the first step", 1) if options.first_step else ("milliseconds a step", 1e3)
    table = Table(f"PyTorch {torch.__version__}, {options.threads} threads; {unit}", scale)
    for name in TIMM if options.timm and options.models == NETWORKS else options.models:
        times = (first_step_seconds if options.first_step else step_seconds)(name, options)
        table.add(name, lead(times), times)
    table.finish()


if __name__ == "__main__":
    main()
