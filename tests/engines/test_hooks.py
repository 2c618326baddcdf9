import pytest

from minimax_plugin.engines.core.patching import Engine, PluginError, Target


class Layer:
    def forward(self, x, mask=None):
        return x

    @classmethod
    def build(cls, x):
        return cls, x


FORWARD = f"{__name__}:Layer.forward"


@pytest.mark.parametrize(
    ("target", "words"),
    [
        (Target("no_such_engine.layers:Layer"), "no_such_engine.layers.Layer is missing"),
        (Target(f"{__name__}:Layer.backward"), "Layer.backward is missing"),
        (Target(FORWARD, "x bias"), "Layer.forward does not take bias"),
        (Target(FORWARD, "x", may_take="self"), "takes mask, which the plugin does not know"),
    ],
)
def test_a_mismatch_names_the_version_the_name_and_what_was_tested(target, words):
    engine = Engine("Pytest", "pytest", ("1.0", "2.0"))
    engine.check([Target(FORWARD, "x"), Target(FORWARD, "x", may_take="self mask")])
    with pytest.raises(
        PluginError, match=rf"Pytest {pytest.__version__}: .*{words}.* tested with Pytest 1\.0, 2\.0"
    ):
        engine.check([target])


def test_a_live_attribute_that_is_gone():
    with pytest.raises(PluginError, match=r"Layer\.forward\.scale is missing"):
        Engine("Pytest", "pytest", ()).read(Layer(), "forward.scale")


def test_only_an_untested_version_gets_a_notice():
    assert Engine("Pytest", "pytest", (pytest.__version__,)).notice is None
    assert "is untested (tested: 1.0), but every hook matches" in Engine("Pytest", "pytest", ("1.0",)).notice


def test_wrapping_twice_runs_one_hook_and_keeps_the_kind_of_method():
    target = Target(f"{__name__}:Layer.build", "x")
    with target.wrapped(lambda original, cls, x: original(cls, x + 1)):
        target.wrap(lambda original, cls, x: original(cls, x + 10))
        assert Layer.build(0) == (Layer, 10)
        assert target.problem() is None
    assert Layer.build(0) == (Layer, 0)


def test_only_a_version_from_before_an_attribute_may_lack_it():
    engine = Engine("Pytest", "pytest", ())
    assert engine.read_since("999.0", Layer(), "scale", earlier=1.0) == 1.0
    assert engine.read_since("999.0", Layer, "forward", earlier=None) is Layer.forward
    for other in (engine, Engine("Other", "no-such-engine", ())):
        with pytest.raises(PluginError, match=r"Layer\.scale is missing"):
            other.read_since("1.0", Layer(), "scale", earlier=1.0)
