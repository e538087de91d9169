"""Schedules against PyTorch's."""

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler

from convgen.language import parse_model
from convgen.layers import SCHEDULES

RATE, EPOCH_STEPS, EPOCHS = 0.5, 7, 12
STEPS = EPOCH_STEPS * EPOCHS
LOSSES = [5, 4, 4, 3.9999, 4.1, 3, 3, 3, 3, 3, 3, 3]

# PyTorch's scheduler for each line, and whether it moves with each step rather than with each epoch.
ROWS = {
    "constant": (lambda o: lr_scheduler.ConstantLR(o, 1), True),
    "step every=5 factor=0.5": (lambda o: lr_scheduler.StepLR(o, 5, 0.5), False),
    "plateau patience=1": (lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=1), False),
    "cosine": (lambda o: lr_scheduler.CosineAnnealingLR(o, STEPS), True),
    "linear": (lambda o: lr_scheduler.LinearLR(o, 1, 0, STEPS), True),
    "onecycle": (lambda o: lr_scheduler.OneCycleLR(o, RATE, STEPS, cycle_momentum=False), True),
}


def schedule(line):
    return parse_model(f"input 1; train {{ schedule {line} }}", "model.net").settings.schedule


def test_every_schedule_has_a_row():
    assert {line.split()[0] for line in ROWS} == set(SCHEDULES)


@pytest.mark.parametrize("line", ROWS)
def test_rates(line):
    make, each_step = ROWS[line]
    optimizer = torch.optim.SGD([torch.zeros(1)], RATE)
    theirs = make(optimizer)
    for epoch, steps in enumerate(np.arange(STEPS).reshape(EPOCHS, EPOCH_STEPS)):
        for rate in schedule(line).rates(RATE, steps, EPOCH_STEPS, EPOCHS, LOSSES[:epoch]):
            assert rate == pytest.approx(optimizer.param_groups[0]["lr"], rel=1e-9)
            optimizer.step()
            if each_step:
                theirs.step()
        if not each_step:
            theirs.step(*[LOSSES[epoch]] if "plateau" in line else [])


def test_warmup_climbs_and_then_the_schedule_starts():
    rates = schedule("linear warmup=0.5").rates(8, np.arange(8), epoch_steps=8, epochs=1)
    assert rates.tolist() == [2, 4, 6, 8, 8, 6, 4, 2]


@pytest.mark.parametrize("line", [*ROWS, "cosine warmup=100"])
@pytest.mark.parametrize("steps", [1, 2, 3, 4])
def test_a_tiny_run_has_usable_rates(line, steps):
    rates = schedule(line).rates(1, np.arange(steps), steps, epochs=1)
    assert ((rates > 0) & (rates <= 1)).all()
    assert rates[0] > 1e-3


def test_a_memo_changes_no_rate():
    plateau, memo = schedule("plateau patience=1"), {}
    for epoch, steps in enumerate(np.arange(STEPS).reshape(EPOCHS, EPOCH_STEPS)):
        arguments = RATE, steps, EPOCH_STEPS, EPOCHS, LOSSES[:epoch]
        for _ in range(2):
            assert plateau.rates(*arguments, memo).tolist() == plateau.rates(*arguments).tolist()
