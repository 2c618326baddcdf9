"""One plan for a step, which all of the step's layers run with their own tensors.

An eager step is bound by host time, so a layer should do little but launch. What the layers share is given
once, as `Phase`s. What differs is given to `run`, by name:

    plan = StepPlan(OP, [Phase(requests, settings, {"scratch": scratch})])
    values = plan.run({"query": query, "key_pages": keys, "out": None}, {"v_scale": 2.0})

`OP.prepare` is called as `prepare(settings, requests, **tensors)`, with the phase's tensors and the layer's.
Launches find the requests' tensors under `block_table`, `seq_lens`, `query_start` and `table_rows`, and a
reference finds them under `requests`. The scalars may differ in every layer at no cost.

vLLM splits a step into decodes and prefills. Each is a `Phase` with its `rows` of the layer's `per_token`
tensors. An argument may also be a `View` of one of the layer's tensors. Slices and views cost as much host
time as launches. So in such a plan, if its program is nothing but launches, only the first layer makes them
and checks them for overlap. Later layers add offsets to their addresses. No torch operation is skipped: any
other program runs whole in every layer, and a `View` that computes a new tensor is refused.

An adapter finds the step's plan again with `StepPlans`:

    _PLANS = StepPlans(make_plan)
    _PLANS.get(metadata, phases, buffer).run({"query": query, "kv_cache": cache})

`torch.compile` cannot trace a `StepPlan`. Where it may be tracing, keep the operation's public plan in
`StepPlans` instead: that plan calls the custom op while tracing, and its own `StepPlan` otherwise.
"""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch.compiler import is_compiling

from ..common.batch import Requests
from .launch import Values, addresses_of, launch_all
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
    """The phase's tokens in the layer's `per_token` tensors, if the plan has those."""


class View(NamedTuple):
    source: str
    """The name of the layer's tensor."""
    make: Callable[[torch.Tensor], torch.Tensor]


class _Bound(NamedTuple):
    """A phase, prepared for the layers of one signature."""

    prepared: Prepared
    rows: slice | None
    shared: dict[str, Any]
    addresses: dict[str, Any] | None = None
    """Those of `shared`, if a layer's arguments are reached by `offsets`."""
    offsets: Sequence[tuple[str, str, int]] = ()
    """For each per-layer argument: its name, its source's name, and its offset there in bytes."""


class StepPlan:
    """It holds the step's tensors, and none of a layer's. `views` has all per-layer arguments, or none."""

    def __init__(
        self, op: Op, phases: Sequence[Phase], per_token: Collection[str] = (), views: Mapping[str, View] = {}
    ) -> None:
        self._op, self._phases, self._per_token, self._views = op, phases, per_token, views
        self._layers = BoundedCache[list[_Bound]]()

    def run(self, tensors: Values, scalars: Mapping[str, Any] = {}) -> Values:
        """If buffers are allocated, it returns the last phase's arguments, which include them."""
        key = (*tensors, *map(signature, tensors.values()))
        phases = self._layers.get(key)
        if phases is None:
            viewed = self._viewed(tensors)
            phases = self._layers.keep(key, [self._bind(phase, tensors, viewed) for phase in self._phases])
        values = tensors
        for prepared, rows, shared, addresses, offsets in phases:
            if addresses is None:
                prepared.run(values := {**shared, **self._sliced(self._viewed(tensors), rows), **scalars})
                continue
            addresses = {**addresses, **scalars}
            for name, source, offset in offsets:
                addresses[name] = tensors[source].data_ptr() + offset
            through_triton = partial(self._run_on_tensors, prepared, rows, shared, tensors, scalars)
            launch_all(prepared.launches, addresses, through_triton)
        return values

    def _run_on_tensors(
        self, prepared: Prepared, rows: slice | None, shared: Values, layer: Values, scalars: Values
    ) -> None:
        prepared.run_on_tensors({**shared, **self._sliced(self._viewed(layer), rows), **scalars})

    def _viewed(self, layer: Values) -> Values:
        if not self._views:
            return layer
        return {name: make(layer[source]) for name, (source, make) in self._views.items()}

    def _sliced(self, layer: Values, rows: slice | None) -> Values:
        return layer if rows is None else {**layer, **{name: layer[name][rows] for name in self._per_token}}

    def _bind(self, phase: Phase, layer: Values, viewed: Values) -> _Bound:
        op, (requests, settings, tensors, rows) = self._op, phase
        own, batch = self._sliced(viewed, rows), requests.tensors()
        arguments = dict(**own, **tensors)
        bounds = (requests.slot_table, requests.max_query_len, requests.max_blocks)
        key = (settings, bounds, *arguments, *map(signature, (*arguments.values(), *batch.values())))
        prepared = op.cache.get(key) or op.cache.keep(
            key, Prepared(op.prepare(settings, requests, **arguments), arguments | batch, op.writes)
        )
        shared = {**tensors, **batch, "requests": requests}
        if not self._per_token:
            return _Bound(prepared, rows, shared)
        sources = {name: view.source for name, view in self._views.items()} or {name: name for name in own}
        offsets = [(name, base, _offset(name, own[name], layer[base])) for name, base in sources.items()]
        if not prepared.only_launches:
            return _Bound(prepared, rows, shared)
        addresses = addresses_of(shared)
        prepared.check_overlap(addresses | addresses_of(own))
        return _Bound(prepared, rows, shared, addresses, offsets)


def _offset(name: str, view: torch.Tensor, source: torch.Tensor) -> int:
    if view.untyped_storage().data_ptr() != source.untyped_storage().data_ptr():
        raise ValueError(f"{name} must be a view of the layer's tensor, but it is a new tensor")
    return int(view.storage_offset() * view.itemsize - source.storage_offset() * source.itemsize)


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
