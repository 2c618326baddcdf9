"""The set-ups of `bench experts`, narrow enough for the CPU."""

from dataclasses import replace

from minimax_plugin.tools.bench import experts
from minimax_plugin.tools.bench.experts.problem import ExpertsProblem
from minimax_plugin.tools.bench.floors import Ceilings

SETUPS = {setup.label: setup for setup in experts.SETUPS}
CEILINGS = Ceilings(3.0, 800, 1500)


def narrow(label):
    setup = SETUPS[label]
    return replace(setup, model=setup.model._replace(experts=16, hidden=256, width=128 * setup.tp))


def rows(setup, backends, device, monkeypatch, sizes=(1, 20)):
    """Every output is checked, and then counts as one microsecond."""
    monkeypatch.setattr(experts.timing, "microseconds", lambda calls, count: 1.0)
    return experts.rows([ExpertsProblem(setup, size, True, device) for size in sizes], backends, CEILINGS)
