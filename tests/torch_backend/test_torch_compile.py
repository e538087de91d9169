"""`torch.compile(backend="convgen")` against eager mode. In float64, rounding hides no mistake."""

import logging
import tomllib
from copy import deepcopy
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close

from convgen.torch_backend import compile_graph, library
from tests.torch_modules import WHOLLY_SUPPORTED, Net, conv, residual


@pytest.fixture(autouse=True)
def _fresh(caplog):
    caplog.set_level(logging.INFO, "convgen")
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    torch.compiler.reset()
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


def images(batch=4, size=8, dtype=torch.float64):
    return torch.randn(batch, 3, size, size, dtype=dtype)


def loss_of(output):
    return (output * torch.arange(output.numel()).cos().view(output.shape)).sum() + output.square().mean()


def compare(module, use, dtype=torch.float64, tolerance=1e-8, **options):
    """`use` takes a callable and its module. Its result, the weights, buffers and gradients must be eager mode's."""
    outcomes = []
    for is_compiled in (False, True):
        own = deepcopy(module).to(dtype)
        torch.manual_seed(1)
        result = use(torch.compile(own, backend=compile_graph, **options) if is_compiled else own, own)
        gradients = {name: each.grad for name, each in own.named_parameters()}
        outcomes.append((result, own.state_dict(), gradients, torch.rand(1)))
    assert_close(outcomes[1], outcomes[0], rtol=tolerance, atol=tolerance)


def training(step, steps=20):
    """`step` takes the callable and the step's number, runs backward passes, and gives what is to be compared."""

    def use(net, module):
        optimizer = torch.optim.SGD(module.parameters(), lr=0.002, momentum=0.9, weight_decay=0.01)
        results = []
        for number in range(steps):
            optimizer.zero_grad()
            results.append(step(net, number))
            optimizer.step()
        return results

    return use


def backward(loss, **options):
    loss.backward(**options)
    return loss.detach()


def plain(net, _):
    return backward(loss_of(net(images())))


def test_the_entry_point_names_the_back_end():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert (
        EntryPoint("convgen", project["entry-points"]["torch_dynamo_backends"]["convgen"], "").load() is compile_graph
    )


@pytest.mark.parametrize("make", WHOLLY_SUPPORTED)
@pytest.mark.sweep(every=3)
def test_supported_modules_train_as_one_segment(make, caplog):
    compare(make(), training(plain))
    assert "in 1 segment" in caplog.text and "PyTorch runs" not in caplog.text


def evaluation_in_between(net, number):
    loss = plain(net, number)
    with torch.inference_mode() if number % 2 else torch.no_grad():
        outputs = net.eval()(images()), net(images())  # the second finds the weights unchanged
    net.train()
    return loss, outputs


def short_batches(net, number):
    return backward(loss_of(net(images(batch=(4, 3, 1)[number % 3]))))


def new_sizes(net, number):
    return backward(loss_of(net(images(size=(8, 10)[number % 2]))))


def accumulation(net, number):
    return plain(net, number), plain(net, number)


def two_forward_passes(net, _):
    first, _unused, second = net(images()), net(images()), net(images())
    return backward(loss_of(first * second))


def retained_graph(net, number):
    output = net(images())
    return backward(output.sum(), retain_graph=True), plain(net, number), backward(loss_of(output))


def weights_changed_in_place(net, number):
    for parameter in net.parameters():
        parameter.data.mul_(0.99)  # which leaves no trace in its version
    return evaluation_in_between(net, number)


def kernels_changed_before_backward(net, number):
    output = net(images())
    kernels = [each for each in net.parameters() if each.ndim > 1]
    for kernel in kernels[1 : number % 5]:
        kernel.data = kernel.data.flip(0) if number % 2 else kernel.data.mul_(-1)
    return backward(loss_of(output), retain_graph=True), backward(output.sum())


def input_gradient(net, _):
    x = images().requires_grad_()
    return backward(loss_of(net(x))), x.grad


def gradient_penalty(net, _):
    x = images().requires_grad_()
    output = net(x)
    (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
    return backward(loss_of(output) + 100 * slope.square().sum())


def weights_changed_before_a_penalty(net, number):
    x = images().requires_grad_()
    output = net(x)
    for parameter in net.parameters():
        if parameter.ndim > 1 or number % 2:
            parameter.data = parameter.data.flip(0) if number % 3 else parameter.data.mul_(-1)
    first = backward(loss_of(output), retain_graph=True)
    (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
    return first, backward(loss_of(output) + slope.square().sum())


def sliced_input(net, _):
    return backward(loss_of(net(images(size=16)[:, :, ::2, 8:])))


@pytest.mark.parametrize(
    "step",
    [
        *(evaluation_in_between, short_batches, new_sizes, accumulation, two_forward_passes, retained_graph),
        *(weights_changed_in_place, kernels_changed_before_backward, input_gradient, gradient_penalty, sliced_input),
        weights_changed_before_a_penalty,
    ],
)
@pytest.mark.sweep(every=3)
def test_twenty_steps_are_eager_modes(step, caplog):
    compare(residual(), training(step))
    assert "generated code runs 3 conv2d" in caplog.text and "PyTorch runs" not in caplog.text


def test_frozen_parameters_and_a_batch_norm_in_evaluation_mode():
    module = residual()
    module.stem.requires_grad_(False)
    module.branch[1].eval()
    compare(module, training(plain))


def test_channels_last_in_float32_with_weights_that_span_several_blocks():
    def step(net, _):
        x = images(dtype=torch.float32).contiguous(memory_format=torch.channels_last).requires_grad_()
        output = net(x)
        return backward(loss_of(output) / 100), x.grad, output.stride()

    module = nn.Sequential(conv(3, 37), nn.BatchNorm2d(37), nn.Tanh(), conv(37, 19))
    compare(module.to(memory_format=torch.channels_last), training(step), torch.float32, 1e-4)


def test_autocast_keeps_its_types_and_is_about_as_exact_as_eager_modes(monkeypatch):
    requests, build = [], library._build
    monkeypatch.setattr(library, "_build", lambda request: requests.append(request) or build(request))
    module, x = nn.Sequential(conv(3, 32), nn.Tanh(), conv(32, 32)), images(dtype=torch.float32)
    seed = torch.randn(4, 32, 8, 8).bfloat16()

    def results(net, autocasts):
        with torch.autocast("cpu", enabled=autocasts):
            output = net(x)
        return output, *torch.autograd.grad(output, [module[0].weight, module[2].weight], seed.to(output.dtype))

    compiled = results(torch.compile(module, backend=compile_graph), True)
    for own, eager, exact in zip(compiled, results(module, True), results(module, False), strict=True):
        assert own.dtype == eager.dtype
        assert (own - exact).norm() <= 2 * (eager - exact).norm()
    assert [request.options.products for request in requests] == ["bfloat16"]


def test_symbolic_sizes_and_floats(caplog):
    compare(residual(), training(short_batches, 3), dynamic=True)
    assert "PyTorch runs" not in caplog.text


def test_a_short_batch_needs_no_build(monkeypatch):
    batches, build = set(), library._build
    monkeypatch.setattr(library, "_build", lambda request: batches.add(request.options.batch) or build(request))
    compare(residual(), training(short_batches, 3))
    assert batches == {4}


def test_without_openmp_it_has_threads_of_its_own(monkeypatch):
    monkeypatch.setattr(library, "_openmp", lambda: (0, 0, 0))
    compare(residual(), training(plain, 2))


def test_sizes_past_the_limit_stay_in_pytorch(caplog):
    with torch._dynamo.config.patch(recompile_limit=2):
        compare(residual(), training(lambda net, number: backward(loss_of(net(images(4 - number)))), 3), dynamic=True)
    assert "PyTorch runs further ones" in caplog.text


def test_attention_and_a_graph_break_stay_in_pytorch(caplog):
    def forward(m, x):
        tokens = m.first(x).relu().flatten(2).transpose(1, 2)
        tokens = tokens + F.scaled_dot_product_attention(tokens, tokens, tokens)
        states, _ = m.lstm(m.second(tokens.transpose(1, 2)).transpose(1, 2))
        return m.head(states[:, -1])

    parts = {"second": nn.Conv1d(4, 4, 8, 8), "lstm": nn.LSTM(4, 3, batch_first=True), "head": nn.Linear(3, 5)}
    compare(Net(forward, first=conv(3, 4), **parts), training(plain))
    assert "generated code runs 1 conv2d" in caplog.text and "PyTorch runs 1 scaled_dot_product_att" in caplog.text


def changes_a_view(m, x):
    y = m.first(x)
    flat = y.flatten(2)
    y[:, :2].mul_(3)
    y[0] = 1
    return m.second(y).flatten(2) + flat


def changes_what_was_read(m, x):
    x = x.sort().values
    with torch.no_grad():
        y = m.first(x)
        x.zero_()
        y = y + m.first(x)
    return m.second(y)


def mixes_samples(m, x):
    y = m.first(x)
    return m.second(y - y.mean(0, keepdim=True) + y.transpose(0, 1) + y.softmax(0) + y[1:2])


def shares_layers(m, x):
    y = m.norm(m.second(m.first(x)))
    return m.norm(m.second(y)) + m.norm.running_mean.view(-1, 1, 1)


def computes_its_weights(m, x):
    weight = m.second.weight
    y = F.conv2d(m.first(x), (weight - weight.mean((1, 2, 3), keepdim=True)).transpose(2, 3), padding=1)
    return y * y.new_empty(4, 1, 1, 1).bernoulli_(0.5).div_(0.5)


def depends_on_values(m, x):
    y = m.first(x)
    return m.second(y if y.sum() > 0 else -y)


def has_a_hook(m, x):
    y = m.first(x)
    y.register_hook(lambda gradient: 2 * gradient)
    return m.second(y)


def hooks_what_was_read(m, x):
    y = m.first(x)
    output = m.second(y)
    y.register_hook(lambda gradient: 2 * gradient)
    return output + y


def binarizes_its_weights(m, x):
    x, real = m.first(x).tanh(), m.second.weight.data
    m.second.weight.data = real.sign()
    x = m.second(x)
    m.second.weight.data = real
    return m.second(m.norm(x))


def has_a_straight_through_estimator(m, x):
    y = m.first(x)
    with torch.no_grad():
        y += m.second(y)
    return m.second(y)


@pytest.mark.parametrize(
    "forward",
    [
        *(changes_a_view, changes_what_was_read, mixes_samples, shares_layers, binarizes_its_weights),
        *(computes_its_weights, depends_on_values, has_a_hook, hooks_what_was_read, has_a_straight_through_estimator),
    ],
)
@pytest.mark.sweep(every=3)
def test_awkward_modules(forward, caplog):
    compare(Net(forward, first=conv(3, 4), second=conv(), norm=nn.BatchNorm2d(4)), training(plain, 3))
    assert "generated code runs" in caplog.text


def test_single_weights_and_stacks_end_no_segment(caplog):
    def forward(m, x):
        x = m.gain * m.first(x).relu() + m.offset
        return m.norm(torch.stack([x, m.second(x)], 1).sum(1)) - m.centre

    numbers = {"gain": torch.rand(1), "offset": torch.rand(()), "centre": torch.rand(1, 1, 1, 1)}
    parts = {name: nn.Parameter(each) for name, each in numbers.items()}
    compare(Net(forward, first=conv(3, 4), second=conv(), norm=nn.BatchNorm2d(4), **parts), training(plain, 3))
    assert "in 1 segment" in caplog.text and "PyTorch runs" not in caplog.text


def test_a_returned_feature_map_gets_its_whole_gradient():
    def step(net, _):
        features, output = net(images())
        features.retain_grad()
        return backward(loss_of(output)), features.grad

    module = Net(lambda m, x: (y := m.first(x), m.second(y)), first=conv(3, 4), second=conv())
    compare(module, training(step, 2))


def test_a_head_that_the_loss_leaves_out_gets_no_gradient():
    def step(net, number):
        outputs = net(images())
        return backward(sum(map(loss_of, outputs[: 2 - number % 2])))

    module = Net(lambda m, x: (m.a(y := m.first(x)), m.b(y)), first=conv(3, 4), a=conv(), b=conv())
    compare(module, training(step, 4))


def test_gradients_at_kinks_and_resizing_by_any_factor(caplog):
    """The first layer gives zeros and its bias, as one that starts at zero does."""

    def forward(m, x):
        y = m.first(x * 0)
        kinks = F.elu, F.relu, F.relu6, F.leaky_relu, F.hardswish, F.hardsigmoid, torch.abs, lambda y: y.clamp(0, 3)
        kinks += F.selu, F.softsign, F.tanhshrink, F.logsigmoid, lambda y: y.clamp_min(0).clamp_max(3)
        kinks += lambda y: torch.max(y, -y), lambda y: F.glu(y, 1), lambda y: (y + 4).reciprocal()
        kinks += (
            lambda y: y.movedim(1, -1).narrow(-1, -3, 2).movedim(3, 1),
            lambda y: y[:, :1] + y[:, :1].norm(dim=(2, 3), keepdim=True),
        )
        return F.interpolate(torch.cat([kink(y) for kink in kinks], 1), None, (1.7, 0.6), "bilinear")

    module = Net(forward, first=conv(3, 4))
    module.first.bias.data = torch.tensor([0.0, 3, -3, 6])
    compare(module, lambda net, _: backward(loss_of(net(images()))))
    assert "PyTorch runs" not in caplog.text


def test_an_unused_result_that_is_nan_spoils_no_gradient():
    module = Net(lambda m, x: (m.second(y := m.first(x)), y.sqrt()), first=conv(3, 4), second=conv())
    compare(module, training(lambda net, _: backward(loss_of(net(images())[0])), 2))


def test_a_whole_step_may_be_compiled():
    def use(net, module):
        step = training(plain, 1)
        step = step if net is module else torch.compile(step, backend=compile_graph)
        return [step(module, module) for _ in range(2)]

    compare(nn.Sequential(conv(3, 4), nn.BatchNorm2d(4)), use)


def test_vectorised_and_forward_mode_derivatives_are_pytorchs():
    def use(net, _):
        x = images().requires_grad_()
        output = net(x)
        rows = torch.autograd.grad(output, x, torch.randn(2, *output.shape).double(), is_grads_batched=True)
        net(x.detach())
        with forward_ad.dual_level():
            return rows, forward_ad.unpack_dual(net(forward_ad.make_dual(images(), images()))).tangent

    compare(conv(3, 4).requires_grad_(False), use)


def test_a_second_backward_pass_is_pytorchs_error():
    loss = torch.compile(residual().double(), backend=compile_graph)(images()).sum()
    loss.backward()
    with pytest.raises(RuntimeError, match="backward through the graph a second time"):
        loss.backward()


def test_a_change_that_autograd_sees_between_the_passes_is_its_error():
    module = nn.Sequential(conv(3), nn.BatchNorm2d(4), conv()).double()
    net = torch.compile(module, backend=compile_graph)
    loss = net(images()).sum()
    module[2].weight.detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_change_between_the_two_passes_of_a_second_derivative_is_an_error():
    module, x = residual().double(), images().requires_grad_()
    (slope,) = torch.autograd.grad(torch.compile(module, backend=compile_graph)(x).sum(), x, create_graph=True)
    module.stem[0].weight.data.mul_(2)
    with pytest.raises(RuntimeError, match="a weight was changed between"):
        slope.square().sum().backward()


def test_statistics_that_move_later_leave_a_gradient_true():
    """Eager mode would mix in the new ones, so only the compiled module's move."""

    def use(net, module):
        loss, before = loss_of(net(images())), deepcopy(module.state_dict())
        for statistic in module.buffers() if net is not module else ():
            statistic.data.add_(1)
        loss.backward()
        module.load_state_dict(before)

    compare(nn.Sequential(conv(3), nn.BatchNorm2d(4), conv()).eval(), use)


def test_other_devices_stay_in_pytorch(caplog):
    output = torch.compile(residual().to("meta"), backend=compile_graph)(torch.empty(2, 3, 8, 8, device="meta"))
    assert output.shape == (2, 5) and "as it takes a tensor on meta" in caplog.text
