"""Races `model.predict` against ONNX Runtime at its best: python -m benchmarks.inference [MODEL ...]

Each network runs on one sample and on its batch. One convgen model serves both, while ONNX Runtime gets a graph with
fixed shapes for each, and may use a single thread on a single sample. Needs the `bench` extra.
"""

import itertools
import logging
import warnings

import numpy as np
import onnxruntime
import torch

from benchmarks import keep_freed_memory
from benchmarks.options import chosen_paths, models_parser
from benchmarks.problem import Problem, assert_agree
from benchmarks.timing import Contender, Table, lead, time_in_turns
from convgen.util.console import plain_failures
from tests.agreement import random_weights
from tests.oracle import Twin

TOLERANCE = 1e-4


def exported(twin, x):
    program = torch.onnx.export(twin.eval(), (torch.from_numpy(x),), input_names=["x"], verbose=False)
    return program.model_proto.SerializeToString()


def onnx_predictor(graph, threads):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.set_denormal_as_zero", "1")  # as convgen does
    session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    outputs = [output.name for output in session.get_outputs()]
    return lambda x: session.run(outputs, {"x": x})[0]


def contender(name, predict, inputs):
    turns = itertools.cycle(inputs)
    return Contender(name, lambda: predict(next(turns)), predict)


def race(problem, twin, samples, options):
    inputs = [x[:samples] for x, _ in problem.batches]
    graph = exported(twin, inputs[0])
    predictors = {"convgen": problem.model.predict, "ONNX Runtime": onnx_predictor(graph, options.threads)}
    if samples == 1 < options.threads:
        predictors["on 1 thread"] = onnx_predictor(graph, 1)
    outputs, *others = (predict(inputs[0]) for predict in predictors.values())
    for other in others:
        assert_agree("the predictions of convgen and ONNX Runtime", outputs, other, TOLERANCE)
    return time_in_turns([contender(*each, inputs) for each in predictors.items()], options.rounds, seconds=0.3)


def main():
    options = models_parser(__doc__, rounds=5).parse_args()
    keep_freed_memory()
    torch.set_num_threads(1)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    warnings.simplefilter("ignore", FutureWarning)  # the exporter's, about its own code
    table = Table(f"ONNX Runtime {onnxruntime.__version__}, {options.threads} threads; milliseconds a call", 1e3)
    for path in chosen_paths(options):
        problem = Problem.chosen(path, options)
        # Fresh statistics and zero biases would hide faults from the check. Neither side scales its input.
        drawn = random_weights(problem.definition, np.random.default_rng(0))
        weights = {name: values for name, values in drawn.items() if not name.startswith("input.")}
        problem.model.load(weights)
        twin = Twin(problem.definition, weights)
        for samples in sorted({1, problem.batch}):
            times = race(problem, twin, samples, options)
            table.add(problem.label(samples), lead(times), times)
    table.finish()


if __name__ == "__main__":
    with plain_failures():
        main()
