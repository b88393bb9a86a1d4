"""What torch.compile may do with the operators.

Inductor uses an operator's inputs and results as scratch, so only the two that copy may enter a
graph, as ordered effects. The others break it. Each needs a fake kernel even so, since tracing
would otherwise run the real one. Nothing here imports the compiler, which takes seconds.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch._subclasses import fake_tensor

RELEASE = tuple(int(number) for number in torch.__version__.split(".")[:2])


def _send(channel: str, x: torch.Tensor) -> None:
    _chain_in_inductor()


def _recv_copy(channel: str, size: list[int], dtype: torch.dtype, device: torch.device) -> Any:
    _chain_in_inductor()
    return torch.empty(size, dtype=dtype, device=device)


def _chain_in_inductor() -> None:
    """Torch 2.11 files the order of effects under a name that its scheduler never looks up.

    Tracing calls this, so Inductor is loaded by then if it is to be used.
    """
    lowering: Any = sys.modules.get("torch._inductor.lowering")
    for operator in torch.ops.cudashare.send.default, torch.ops.cudashare.recv_copy.default:
        if lowering and (2, 10) <= RELEASE < (2, 16) and operator not in lowering.lowerings:
            fallback = lowering.fallback_handler(operator, add_to_fallback_set=False)
            lowering.lowerings[operator] = functools.partial(_lower, lowering, fallback)


def _lower(lowering: Any, fallback: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    graph, result = lowering.V.graph, fallback(*args, **kwargs)
    # It looks for an operator's tag against CUDA graphs on the effect around it, and finds none.
    graph.disable_cudagraphs_reason = "a CUDA graph cannot replay a cudashare operator"
    new = next(
        op for op in reversed(graph.operations) if isinstance(op, lowering.ir.FallbackKernel)
    )
    for earlier in graph.effectful_ops.values() if hasattr(graph, "additional_buffer_deps") else ():
        graph.additional_buffer_deps[new.get_operation_name()].add(earlier.get_name())
    return result


def _break(operator: Any, *args: Any, **kwargs: Any) -> NoReturn:
    raise fake_tensor.UnsupportedOperatorException(operator)


def _order(operator: Any) -> bool:
    """Makes the operator an ordered effect, from torch 2.5."""
    effects = sys.modules.get("torch._higher_order_ops.effects")
    has_them = all(hasattr(effects, name) for name in ("_register_effectful_op", "_EffectType"))
    if not effects or not has_them or RELEASE < (2, 5):
        return False
    effects._register_effectful_op(operator, effects._EffectType.ORDERED)
    torch.fx.node.has_side_effect(operator)
    if RELEASE < (2, 11):
        # Freezing would take the start of the chain of effects for a constant, and run the chain
        # while it compiles. And it would take the end for dead code, and drop the chain.
        start, end = torch.ops.prims._make_token.default, torch.ops.prims._sink_tokens.default
        start._tags = [*{*start.tags, torch.Tag.nondeterministic_seeded}]
        torch.fx.node.has_side_effect(end)
    return True


def _refusing_meta(traced: Callable[..., Any]) -> Callable[..., Any]:
    """Torch also calls a fake kernel for real tensors on the meta device."""

    def kernel(*args: Any, **kwargs: Any) -> Any:
        for x in (*args, *kwargs.values()):
            if isinstance(x, torch.Tensor) and x.is_meta and not fake_tensor.is_fake(x):
                raise RuntimeError(
                    "NotShareableError: a tensor on device meta cannot be shared, since it has no "
                    "memory. Share dense CPU or CUDA tensors."
                )
        return traced(*args, **kwargs)

    return kernel


def guard(names: Iterable[str]) -> None:
    if not hasattr(torch.library, "register_fake"):
        # Before torch 2.4, one list of rules decides, and the first that matches wins.
        later = sys.modules.get("torch._subclasses.fake_impls")
        rules = later.op_implementations_checks if later else fake_tensor.op_implementations
        rules.insert(0, (lambda op: op.namespace == "cudashare", lambda _, op, *a, **k: _break(op)))
        return
    copying: dict[str, Callable[..., Any]] = {"send": _send, "recv_copy": _recv_copy}
    for name in names:
        overloads = getattr(torch.ops.cudashare, name)
        for operator in (getattr(overloads, each) for each in overloads.overloads()):
            is_ordered = name in copying and _order(operator)
            traced = copying[name] if is_ordered else functools.partial(_break, operator)
            torch.library.register_fake(operator, _refusing_meta(traced))
