"""Derivatives of scalar expressions."""

from collections.abc import Callable
from math import pi, sqrt

from convgen.graph.expr import Apply, Expr, exp, select, walk

# Each rule takes the result's gradient, the result and the arguments, and gives each argument's
# gradient. Rules lean on the result where they can, so that a layer's input need not be kept.
_RULES: dict[str, Callable[..., tuple[Expr | None, ...]]] = {
    "add": lambda g, y, a, b: (g, g),
    "subtract": lambda g, y, a, b: (g, -g),
    "multiply": lambda g, y, a, b: (g * 2 * a, None) if a is b else (g * b, g * a),
    "divide": lambda g, y, a, b: (g / b, -(g * y) / b),
    "negate": lambda g, y, x: (-g,),
    "exp": lambda g, y, x: (g * y,),
    "log": lambda g, y, x: (g / x,),
    "sqrt": lambda g, y, x: (g * 0.5 / y,),
    "tanh": lambda g, y, x: (g * (1 - y * y),),
    "erf": lambda g, y, x: (g * (2 / sqrt(pi)) * exp(-(x * x)),),
    "sigmoid": lambda g, y, x: (g * y * (1 - y),),
    "select": lambda g, y, condition, a, b: (None, select(condition, g, 0), select(condition, 0, g)),
    "clamp_min": lambda g, y, x, bound: (select(y <= bound, 0, g), None),
    "clamp_max": lambda g, y, x, bound: (select(y >= bound, 0, g), None),
    "uniform": lambda g, y, *arguments: (None,) * len(arguments),
}


def leaf_gradients(root: Expr, result: Expr, gradient: Expr) -> dict[Expr, Expr]:
    """The gradient of each leaf of `root` that has one. `result` stands for the value of `root`."""
    gradients = {root: gradient}
    for expr in reversed(list(walk(root))):
        if isinstance(expr, Apply) and expr in gradients:
            value = result if expr is root else expr
            shares = _RULES[expr.function](gradients.pop(expr), value, *expr.arguments)
            for argument, share in zip(expr.arguments, shares, strict=True):
                if share is not None:
                    gradients[argument] = gradients[argument] + share if argument in gradients else share
    return gradients
