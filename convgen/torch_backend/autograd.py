"""Runs a segment as an autograd function."""

import weakref
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch.autograd.graph import register_multi_grad_hook
from torch.fx import Graph, GraphModule, Node

from convgen.runtime.engine import BuildOptions, Precision, Products
from convgen.torch_backend.library import Program, Runner, State
from convgen.torch_backend.lowering import Layout, Lowering, Port
from convgen.torch_backend.partition import Segment

Gradients = Sequence[torch.Tensor | None]


class CompiledSegment:
    """`run` takes the values of `operands`, and gives those of `results`."""

    def __init__(self, segment: Segment) -> None:
        self._segment, self._dtype = segment, segment.translator.precision
        self._lowering = lowering = Lowering(segment)
        ported = [port.node for port in lowering.operands]
        self.operands = [*ported, *(node for node in segment.operands if node not in ported)]
        self.results = [port.node for port in lowering.outputs]
        infos = [segment.graph.tensor(node) for node in self.results]
        self._as_eager = [(Layout(info.shape, info.strides, False), info.dtype) for info in infos]
        self.is_differentiable = [info.requires_grad for info in infos]

        precision: Precision = "float64" if self._dtype is torch.float64 else "float32"
        rounds = any(segment.graph.tensor(node).dtype is torch.bfloat16 for node in segment.layers)  # under autocast
        products: Products = "bfloat16" if rounds else "exact"
        options = BuildOptions(segment.translator.batch, torch.get_num_threads(), precision, products)
        self.runner = Runner(lowering.module, options, lowering.constants)
        self._factors = factors = {port: lowering.operands.index(port) for port in lowering.factors}
        weights = {port: port.tensor for port in lowering.weights}
        self._forward = Program(self.runner, "forward", weights, lowering.statistics, [*factors])
        self._passed = [lowering.operands.index(port) for port in (*weights, *lowering.statistics, *factors)]
        self._backward = None
        if "backward" in lowering.module.graphs:
            self._gradients = {port: port.gradient for port in lowering.weights if port.gradient}
            self._backward = Program(self.runner, "backward", {}, self._gradients, [*factors], verifies=True)

    def run(self, *operands: torch.Tensor) -> Sequence[torch.Tensor]:
        if self._backward:
            results: Sequence[torch.Tensor] = _Function.apply(self, *operands)  # type: ignore[no-untyped-call]
            return results
        with torch.no_grad():
            return self.forward(operands, keeps_state=False)[0]

    def forward(self, operands: Sequence[torch.Tensor], keeps_state: bool) -> tuple[list[torch.Tensor], State]:
        """The results, and the state, which has all that `backward` needs."""
        lowering, dtype, runner = self._lowering, self._dtype, self.runner
        tensors = [port.layout.conformed(each, dtype) for port, each in zip(lowering.operands, operands, strict=False)]
        results = {port.name: port.layout.empty(dtype) for port in lowering.outputs}
        arrays = results | {port.name: tensor for port, tensor in zip(lowering.inputs, tensors, strict=False)}
        with runner.lock:
            state = runner.take_state()
            try:
                self._forward(state, arrays, [tensors[at] for at in self._passed])
            finally:
                runner.free_states += [] if keeps_state else [state]
        pairs = zip(results.values(), self._as_eager, strict=True)
        return [layout.conformed(result, wanted) for result, (layout, wanted) in pairs], state

    def factors(self, operands: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """In eager mode `linear` keeps a view of its matrix, which does not follow an assignment to `.data`."""
        return [operands[at].detach() if operands[at].ndim == 2 else operands[at] for at in self._factors.values()]

    def backward(self, ctx: Any, seeds: Gradients) -> Gradients:
        """As in eager mode, an operand that reaches only unused results gets None."""
        assert self._backward
        lowering, dtype = self._lowering, self._dtype
        arrays = {
            f"d{port.name}": port.layout.empty(dtype).zero_() if seed is None else port.layout.conformed(seed, dtype)
            for port, seed, wanted in zip(lowering.outputs, seeds, self.is_differentiable, strict=True)
            if wanted
        }
        gradients = {port: port.layout.empty(dtype) for port in lowering.operands if port.gradient}
        arrays |= {f"d{port.name}": gradients[port] for port in lowering.inputs if port.gradient}
        written = [gradients[port] for port in self._gradients]
        factors = [port.layout.conformed(each, dtype) for port, each in zip(self._factors, ctx.factors, strict=True)]
        with self.runner.lock:
            has_run = self._backward(ctx.state, arrays, written + factors)
            has_run = has_run or self._backward_with_new_kernels(ctx, arrays, written, factors)
        used = {at for at, seed in enumerate(seeds) if seed is not None}
        found = [None if used.isdisjoint(port.outputs) else gradients.get(port) for port in lowering.operands]
        # An unused result's gradient is zeros here, which an infinite slope turns into NaN. Eager mode skips it.
        has_unused = len(used) < sum(self.is_differentiable)
        if not has_run or (has_unused and any(each.sum().isnan() for each in found if each is not None)):
            return self.backward_in_pytorch(ctx, seeds)
        return [*found, *[None] * (len(self.operands) - len(found))]

    def _backward_with_new_kernels(
        self, ctx: Any, arrays: dict[str, torch.Tensor], written: list[torch.Tensor], factors: list[torch.Tensor]
    ) -> bool:
        """After a change through `.data`, eager mode's backward pass multiplies by the new weights.

        Generated code also computes activations again from a norm's weights, so with new ones of those it does not run.
        """
        ctx.saved_tensors  # noqa: B018 (raises PyTorch's own error for a change that autograd has seen)
        new, old = dict(zip(self._factors, factors, strict=True)), self._weights_as_read(ctx)
        kernels = {port: each for port, each in new.items() if port.variable and port.variable.is_kernel}
        if not all(torch.equal(old[port].ravel(), new[port].ravel()) for port in new.keys() - kernels):
            return False
        program = Program(self.runner, "backward", {port: port.tensor for port in kernels}, self._gradients, [*new])
        return program(ctx.state, arrays, [*kernels.values(), *written, *factors])

    def _weights_as_read(self, ctx: Any) -> dict[Port, torch.Tensor]:
        """Those of the forward pass. They are kept, as new kernels replace them in the state."""
        ctx.weights = ctx.weights or {port: self.runner.weight(ctx.state, port) for port in self._lowering.weights}
        weights: dict[Port, torch.Tensor] = ctx.weights
        return weights

    def backward_in_pytorch(self, ctx: Any, seeds: Gradients) -> Gradients:
        """PyTorch repeats the forward pass on copies, with the weights of then, and goes back with those of now."""
        operands = ctx.saved_tensors
        old = {self._lowering.operands.index(port): each for port, each in self._weights_as_read(ctx).items()}
        new = dict(enumerate(operands)) | dict(zip(self._factors.values(), ctx.factors, strict=True))
        with torch.enable_grad(), torch.autocast("cpu", enabled=False):
            leaves = [each.to(self._dtype).view_as(each) for each in operands]
            copies = [leaf.clone() for leaf in leaves]
            for at, weight in old.items():
                copies[at].data.copy_(weight.ravel()[: copies[at].numel()].view_as(copies[at]))
            results = self._in_pytorch(*copies)
        for at in old:
            copies[at].data.copy_(new[at].data)
        pairs = [(r, s.to(r.dtype)) for r, s in zip(results, seeds, strict=True) if s is not None and r.requires_grad]
        wanted = [leaf for leaf in leaves if leaf.requires_grad]
        outputs, given = [each for each, _ in pairs], [each for _, each in pairs]
        gradients = torch.autograd.grad(outputs, wanted, given, create_graph=torch.is_grad_enabled(), allow_unused=True)
        check = partial(_refuse_changes, [(copies[at].detach(), new[at]) for at in self._factors.values()])
        register_multi_grad_hook([each for each in gradients if each is not None], check, mode="any")
        found = iter(gradients)
        return [next(found) if leaf.requires_grad else None for leaf in leaves]

    @cached_property
    def _in_pytorch(self) -> GraphModule:
        graph = Graph()
        copies: dict[Node, Node] = {node: graph.placeholder(f"operand{at}") for at, node in enumerate(self.operands)}
        for node in self._segment.nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output([copies[node] for node in self.results])
        return GraphModule({}, graph)


def _refuse_changes(weights: Sequence[tuple[torch.Tensor, torch.Tensor]], _: object) -> None:
    """A second derivative reads copies of the weights, where eager mode's would read their new values."""
    if not all(torch.allclose(copy, now.to(copy.dtype), 0, 0, equal_nan=True) for copy, now in weights):
        raise RuntimeError(
            "convgen: a weight was changed between a backward pass with create_graph=True and the one that"
            " differentiates its result. Change it after both"
        )


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, segment: CompiledSegment, *operands: torch.Tensor) -> tuple[torch.Tensor, ...]:
        results, ctx.state = segment.forward(operands, keeps_state=True)
        ctx.segment, ctx.release = segment, weakref.finalize(ctx, segment.runner.free_states.append, ctx.state)
        ctx.save_for_backward(*operands)
        ctx.factors, ctx.weights = segment.factors(operands), None
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *(r for r, wanted in zip(results, segment.is_differentiable, strict=True) if not wanted)
        )
        return tuple(results)

    @staticmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]  # a compiled function may call `loss.backward()`
    def backward(ctx: Any, *seeds: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        is_vectorized = not all(torch._C._has_storage(seed) for seed in seeds if seed is not None)  # as in `jacobian`
        # Without its state, reading the saved tensors raises PyTorch's own error about a second backward pass.
        if torch.is_grad_enabled() or is_vectorized or not ctx.release.alive:
            return None, *ctx.segment.backward_in_pytorch(ctx, seeds)
        gradients = ctx.segment.backward(ctx, seeds)
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.release()
            del ctx.factors, ctx.weights
        return None, *gradients
