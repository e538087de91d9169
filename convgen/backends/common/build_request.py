"""What a back end needs to build a module, and its cache key."""

from collections.abc import Container, Hashable, Iterable
from dataclasses import replace
from functools import cached_property

from convgen.graph.alignment import aligned, aligned_bytes
from convgen.graph.module import Graph, Module, fingerprint
from convgen.graph.primitives import Input, Position, StepInput, Stored
from convgen.graph.programs import Program, lower
from convgen.graph.tensor import DType, Tensor
from convgen.runtime.cache import compiler_fingerprint
from convgen.runtime.engine import BuildOptions
from convgen.runtime.interface import Interface, ProgramInterface, Row, StateView


class BuildRequest:
    """Equal keys mean equal programs and options, so a back end that has cached a key need lower no graph."""

    def __init__(self, module: Module, options: BuildOptions, frozen: Container[Tensor] = ()) -> None:
        """`frozen` tensors stay out of the state. That is for exports, which place them, and use no cache."""
        self.module, self.options = module, options
        self._state = _StateLayout(options, frozen)
        self.interface = _interface(module, self._state)
        self._programs: dict[str, Program] = {}

    @cached_property
    def key(self) -> str:
        return repr((fingerprint(self.module), self.options, compiler_fingerprint()))

    def without_tf32(self) -> "BuildRequest":
        """As a CPU builds it. Lowering does not depend on the products, so both requests share their programs."""
        if self.options.products != "tf32":
            return self
        exact = BuildRequest(self.module, replace(self.options, products="exact"))
        exact._programs = self._programs
        return exact

    @property
    def state_offsets(self) -> dict[Tensor, int]:
        return {tensor: view.start for tensor, view in self._state.views.items()}

    def program(self, name: str) -> Program:
        if name not in self._programs:
            interface = self.interface
            outputs = {output: view.start for output, view in interface.programs[name].step_outputs.views.items()}
            program = lower(name, self.module.graphs[name], self.state_offsets, outputs)
            self._programs[name] = replace(program, arrays=(interface.inputs, interface.outputs))
        return self._programs[name]

    def programs(self) -> list[Program]:
        return list(map(self.program, self.module.graphs))


class _StateLayout:
    """Hands out the state's bytes from front to back."""

    def __init__(self, options: BuildOptions, frozen: Container[Tensor]) -> None:
        self.options, self.frozen, self.end = options, frozen, 0
        self.views: dict[Tensor, StateView] = {}

    def add(self, tensor: Tensor, parts: Iterable[Tensor] = ()) -> None:
        if tensor not in self.views and tensor not in self.frozen:
            self.end = start = aligned_bytes(self.end)
            for part in parts:
                self.views[part] = self._take(part, part.dtype)
            whole = StateView(start, self.end, self._type_name(tensor.dtype))
            self.views[tensor] = whole if parts else self._take(tensor, tensor.dtype)

    def row(self, tensors: dict[str, Tensor]) -> Row:
        """Allocates a block of step inputs or outputs, which the engine copies whole. Scalars come last, unpadded."""
        self.end = aligned_bytes(self.end)
        names = sorted(tensors, key=lambda name: tensors[name].shape.size == 1)
        views = {name: self._take(tensors[name], DType.REAL, pads=tensors[name].shape.size > 1) for name in names}
        return Row(views, self.options.precision)

    def _take(self, tensor: Tensor, dtype: DType, pads: bool = True) -> StateView:
        size = tensor.shape.size * (self.options.batch if tensor.shape.batched else 1)
        start, itemsize = self.end, dtype.itemsize(self.options.precision)
        self.end += aligned_bytes(aligned(size) * itemsize) if pads else itemsize
        return StateView(start, start + size * itemsize, self._type_name(dtype))

    def _type_name(self, dtype: DType) -> str:
        return self.options.precision if dtype is DType.REAL else dtype.value


def _interface(module: Module, state: _StateLayout) -> Interface:
    for tensor, parts in module.state.items():
        state.add(tensor, parts)
    for tensor in module.tensors:
        if type(tensor.op) is Stored:
            state.add(tensor)
    stored: dict[Hashable, StateView] = dict(state.views.items())

    names = {tensor: tensor.op.name for tensor in module.tensors if isinstance(tensor.op, StepInput)}
    step_inputs = state.row({name: tensor for tensor, name in names.items()})
    state.views |= {tensor: step_inputs.views[name] for tensor, name in names.items()}
    programs = {name: _program_interface(graph, state) for name, graph in module.graphs.items()}
    outputs = tuple(dict.fromkeys(name for program in programs.values() for name in program.sample_outputs))
    inputs, options = _input_names(module.tensors), state.options
    size = aligned_bytes(state.end)
    return Interface(options.batch, options.precision, stored, size, inputs, outputs, step_inputs, programs)


def _program_interface(graph: Graph, state: _StateLayout) -> ProgramInterface:
    return ProgramInterface(
        _input_names(graph.tensors),
        {name: tensor.shape.size for name, tensor in graph.outputs.items() if tensor.shape.batched},
        state.row({name: tensor for name, tensor in graph.outputs.items() if not tensor.shape.batched}),
        writes_state=bool(graph.writes),
        training=graph.training,
    )


def _input_names(tensors: Iterable[Tensor]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(t.op.name for t in tensors if isinstance(t.op, Input) and t.op != Position()))
