"""One plan for a step, which all of the step's layers run with their own tensors.

An eager step is bound by host time, so a layer should do little but launch. What the layers share is given
once, as `Phase`s. What differs is given to `run`, by name:

    plan = StepPlan(OP, [Phase(requests, settings, {"scratch": scratch})])
    values = plan.run({"query": query, "key_pages": keys, "out": None}, {"v_scale": 2.0})

`OP.prepare` is called as `prepare(settings, requests, **tensors)`, with the phase's tensors and the layer's.
Launches find the requests' tensors under `block_table`, `seq_lens`, `query_start` and `table_rows`, and a
reference finds them under `requests`. The scalars may differ in every layer at no cost.

vLLM splits a step into decodes and prefills. Each is a `Phase` with its `rows` of the layer's `per_token`
tensors, which are reached by adding to their addresses. Nothing is recorded or replayed: an adapter makes its
views in every layer, and the plan runs all of its program every time.

An adapter finds the step's plan again with `StepPlans`:

    _PLANS = StepPlans(make_plan)
    _PLANS.get(metadata, phases, buffer).run({"query": query.view(-1, heads, dim), "key_pages": keys})

`torch.compile` cannot trace a `StepPlan`. Where it may be tracing, keep the operation's public plan in
`StepPlans` instead: that plan calls the custom op while tracing, and its own `StepPlan` otherwise.
"""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from torch.compiler import is_compiling

from ..common.batch import Requests
from .launch import Values
from .op import BoundedCache, Op, Prepared, signature

Plan = TypeVar("Plan")
MAX_STEPS = 4
"""Prefill and decode, of two micro-batches. More would only keep old batches' tensors alive."""


class Phase(NamedTuple):
    requests: Requests
    settings: Hashable
    tensors: Mapping[str, Any] = {}
    """The arguments that are the same in every layer."""
    rows: slice | None = None
    """The phase's tokens in the layer's `per_token` tensors, if not all."""


class _Bound(NamedTuple):
    prepared: Prepared
    shared: dict[str, Any]
    rows: slice | None
    offsets: dict[str, int]


class StepPlan:
    """It holds the step's tensors, and none of a layer's."""

    def __init__(self, op: Op, phases: Sequence[Phase], per_token: Collection[str] = ()) -> None:
        self._op, self._phases, self._per_token = op, phases, per_token
        self._layers = BoundedCache[list[_Bound]]()

    def run(self, tensors: Values, scalars: Mapping[str, Any] = {}) -> Values:
        """Returns the last phase's arguments, with the buffers that were allocated for it."""
        key = (*tensors, *map(signature, tensors.values()))
        phases = self._layers.get(key)
        if phases is None:
            phases = self._layers.keep(key, [self._bind(phase, tensors) for phase in self._phases])
        values = tensors
        for prepared, shared, rows, offsets in phases:
            values = {**shared, **tensors, **scalars}
            prepared.run(values, rows, offsets)
        return values

    def _bind(self, phase: Phase, layer: Values) -> _Bound:
        op, (requests, settings, shared, rows) = self._op, phase
        arguments, offsets = dict(**layer, **shared), {}
        if rows is not None:
            for name in self._per_token:
                arguments[name] = layer[name][rows]
                offsets[name] = (rows.start or 0) * layer[name].stride(0) * layer[name].itemsize
        batch = requests.tensors()
        bounds = (requests.slot_table, requests.max_query_len, requests.max_blocks)
        key = (settings, bounds, *arguments, *map(signature, (*arguments.values(), *batch.values())))
        prepared = op.cache.get(key) or op.cache.keep(
            key, Prepared(op.prepare(settings, requests, **arguments), arguments | batch, op.writes)
        )
        return _Bound(prepared, {**shared, **batch, "requests": requests}, rows, offsets)


class StepPlans(Generic[Plan]):
    """The plans of the last few steps, each made by `make(*shared)` for the step's first layer."""

    def __init__(self, make: Callable[..., Plan]) -> None:
        self._make, self._plans = make, BoundedCache[tuple[Plan, object]](MAX_STEPS)

    def get(self, step: object, *shared: Hashable) -> Plan:
        """`step` is the engine's metadata, or `None`. It and the tensors in `shared` match by identity."""
        if is_compiling():
            return self._make(*shared)
        key = (id(step), shared)
        # The step is kept with its plan, so that no other object gets its id.
        return (self._plans.get(key) or self._plans.keep(key, (self._make(*shared), step)))[0]
