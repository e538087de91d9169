"""Races `model.predict` against ONNX Runtime and OpenVINO: python -m benchmarks.inference [MODEL ...]

Each network runs on one sample and on its batch. One convgen model serves both, while the peers get a graph with
fixed shapes for each, and may use a single thread on a single sample. OpenVINO is held to float32, unless convgen has
`--precision bfloat16`. Needs the `bench` extra, and `pip install --no-deps openvino`, which leaves out its telemetry.
"""

import itertools
import logging
import sys
import warnings

import numpy as np
import onnxruntime
import torch

from benchmarks import keep_freed_memory
from benchmarks.contenders import ROUNDED
from benchmarks.options import add_precision, chosen_paths, models_parser
from benchmarks.problem import Problem, assert_agree
from benchmarks.timing import Contender, Table, lead, time_in_turns
from convgen.util.console import plain_failures
from tests.agreement import random_weights
from tests.oracle import Twin

TOLERANCE = 1e-4


def randomized_twin(problem):
    """Fresh statistics and zero biases would hide faults, so both sides get random ones. Neither scales its input."""
    drawn = random_weights(problem.definition, np.random.default_rng(0))
    weights = {name: values for name, values in drawn.items() if not name.startswith("input.")}
    problem.model.load(weights)
    return Twin(problem.definition, weights)


def prepare_peers():
    """Gives their names and versions."""
    keep_freed_memory()
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)  # the exporter's and the quantiser's advice
    warnings.simplefilter("ignore", FutureWarning)  # the exporter's, about its own code
    return f"ONNX Runtime {onnxruntime.__version__}, OpenVINO {import_openvino().__version__.partition('-')[0]}"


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


def import_openvino():
    sys.modules["openvino_telemetry"] = None  # so that importing it fails, even if it is installed: it reports home
    import openvino

    return openvino


def openvino_predictor(graph, threads, precision):
    """With `bfloat16` it chooses its own precision, which is that where the processor has it."""
    core, config = import_openvino().Core(), {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    config |= {} if precision == "bfloat16" else {"INFERENCE_PRECISION_HINT": "f32"}
    request = core.compile_model(core.read_model(graph), "CPU", config).create_infer_request()
    return lambda x: request.infer([x], share_inputs=True, share_outputs=True)[0]


def contender(name, predict, inputs):
    turns = itertools.cycle(inputs)
    return Contender(name, lambda: predict(next(turns)), predict)


def race(problem, twin, samples, options):
    inputs = [x[:samples] for x, _ in problem.batches]
    graph = exported(twin, inputs[0])
    predictors = {"convgen": problem.model.predict}
    for suffix, threads in {
        "": options.threads,
        **({" on 1 thread": 1} if samples == 1 < options.threads else {}),
    }.items():
        predictors[f"ONNX Runtime{suffix}"] = onnx_predictor(graph, threads)
        predictors[f"OpenVINO{suffix}"] = openvino_predictor(graph, threads, options.precision)
    outputs, tolerance = problem.model.predict(inputs[0]), ROUNDED if options.precision == "bfloat16" else TOLERANCE
    for name, predict in list(predictors.items())[1:]:
        assert_agree(f"the predictions of convgen and {name}", outputs, predict(inputs[0]), tolerance)
    return time_in_turns([contender(*each, inputs) for each in predictors.items()], options.rounds, seconds=0.3)


def main():
    options = add_precision(models_parser(__doc__, rounds=5)).parse_args()
    table = Table(f"{prepare_peers()}, {options.threads} threads, {options.precision}; milliseconds a call", 1e3)
    for path in chosen_paths(options):
        problem = Problem.chosen(path, options, precision=options.precision)
        twin = randomized_twin(problem)
        for samples in sorted({1, problem.batch}):
            times = race(problem, twin, samples, options)
            table.add(problem.label(samples), lead(times), times)
    table.finish()


if __name__ == "__main__":
    with plain_failures():
        main()
