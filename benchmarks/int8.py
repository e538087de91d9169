"""Races an int8 model against ONNX Runtime and OpenVINO at any precision: python -m benchmarks.int8 [MODEL ...]

Each network runs on one sample and on its batch. The peers get graphs with fixed shapes, in float32 and from ONNX
Runtime's `quantize_static` (QDQ, a scale for each filter, unsigned activations). OpenVINO also runs in bfloat16, and
on one sample both may use a single thread. A short trial finds each peer's fastest way, which then takes turns with
convgen. It needs what `benchmarks.inference` does.
"""

import time
from pathlib import Path
from tempfile import TemporaryDirectory

from onnxruntime import quantization

import convgen
from benchmarks.inference import contender, exported, onnx_predictor, openvino_predictor, prepare_peers, randomized_twin
from benchmarks.options import chosen_paths, models_parser
from benchmarks.problem import Problem, assert_agree
from benchmarks.timing import Table, lead, time_in_turns, trial
from convgen.errors import Error
from convgen.util.console import plain_failures

TOLERANCE = 0.25  # each side has its own scales, and random weights magnify what they round
PAUSE = 0.06  # seconds: longer than these thread pools spin


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, x):
        self._batches = iter([{"x": x}])

    def get_next(self):
        return next(self._batches, None)


def prepare(problem, folder):
    """Writes convgen's int8 model, and the peers' graphs for each number of samples."""
    twin, batch = randomized_twin(problem), problem.batches[0][0]
    int8 = problem.model.quantize(batch)
    folder.mkdir(parents=True, exist_ok=True)
    for samples in {1, problem.batch}:
        floats = folder / f"float{samples}.onnx"
        floats.write_bytes(exported(twin, batch[:samples]))
        options = {"per_channel": True, "activation_type": quantization.QuantType.QUInt8}
        quantization.quantize_static(floats, folder / f"int{samples}.onnx", Calibration(batch[:samples]), **options)
    int8.save(folder / "int8.safetensors")


def ways(folder, samples, threads):
    """For each peer, its predictors by name. The first is in float32."""
    floats, integers = ((folder / f"{kind}{samples}.onnx").read_bytes() for kind in ("float", "int"))
    graphs = {"float32": floats, "int8": integers}
    rounded = {"bfloat16": floats, "int8 and bfloat16": integers}
    onnx, openvino = {}, {}
    for count in sorted({threads, 1 if samples == 1 else threads}):
        suffix = " on 1 thread" * (count < threads)
        for name, graph in graphs.items():
            onnx[f"ONNX Runtime {name}{suffix}"] = onnx_predictor(graph, count)
            openvino[f"OpenVINO {name}{suffix}"] = openvino_predictor(graph, count, "float32")
        for name, graph in rounded.items():
            openvino[f"OpenVINO {name}{suffix}"] = openvino_predictor(graph, count, "bfloat16")
    return onnx, openvino


def race(problem, folder, samples, options):
    inputs = [x[:samples] for x, _ in problem.batches]
    model = convgen.load(folder / "int8.safetensors", threads=options.threads)
    contenders = [contender("convgen", model.predict, inputs)]
    for predictors in ways(folder, samples, options.threads):
        name, floats = next(iter(predictors.items()))
        assert_agree(f"the predictions of convgen and {name}", model.predict(inputs[0]), floats(inputs[0]), TOLERANCE)
        contenders.append(min((contender(*way, inputs) for way in predictors.items()), key=rested_trial))
    return time_in_turns(contenders, options.rounds, options.seconds, PAUSE)


def rested_trial(way):
    time.sleep(PAUSE)
    return trial(way, 0.03)


def main():
    parser = models_parser(__doc__, rounds=5)
    parser.add_argument("--seconds", type=float, default=0.3, help="of each turn")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keeps the quantised models there for later runs")
    options = parser.parse_args()
    table = Table(f"{prepare_peers()}, {options.threads} threads; milliseconds a call", 1e3)
    with TemporaryDirectory() as temporary:
        for path in chosen_paths(options):
            problem = Problem.chosen(path, options)
            folder = Path(options.keep or temporary, f"{path.stem}_{problem.batch}")
            try:
                if not (folder / "int8.safetensors").exists():
                    prepare(problem, folder)
            except Error as error:
                print(f"{problem.definition.name}: {error}")
                continue
            for samples in sorted({1, problem.batch}):
                times = race(problem, folder, samples, options)
                table.add(problem.label(samples), lead(times), times)
    table.finish()


if __name__ == "__main__":
    with plain_failures():
        main()
