"""Our top-k through SGLang's indexer metadata and `DSATopKBackend`."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
from sglang.srt import runtime_context
from sglang.srt.environ import envs
from sglang.srt.layers.attention.dsa.dsa_indexer_metadata import DSAIndexerMetadata
from sglang.srt.layers.attention.dsa.dsa_topk_backend import DSATopKBackend, TopkTransformMethod

from minimax_plugin import reference
from minimax_plugin.engines.core.options import Choice
from minimax_plugin.engines.core.patching import PluginError
from minimax_plugin.engines.core.report import Report
from minimax_plugin.engines.sglang import compat, targets, worker

from ..token_scores import DEVICE, WIDTH, K, as_sets, ints, replayed, scores, values

pytestmark = pytest.mark.window
PAGE = 64
PAGED, RAGGED = TopkTransformMethod.PAGED, TopkTransformMethod.RAGGED
KEYS, QUERIES = [K + 40, 7, WIDTH - K - 50], [3, 1, 2]
"""Three requests, whose keys lie end to end in prefill."""
REQUESTS = [0, 0, 0, 1, 2, 2]
LENGTHS = [KEYS[0] - 2, KEYS[0] - 1, KEYS[0], KEYS[1], KEYS[2] - 1, KEYS[2]]
STARTS = [sum(KEYS[:request]) for request in REQUESTS]


def start(choice=("topk",), kinds=None, backend=None, dcp_size=1, **held):
    """A worker's steps, for another model. The indexer's constructor needs DeepGEMM and a GPU."""
    model = torch.nn.ModuleList()
    for layer, kind in enumerate([targets.TOKEN_INDEXER.get()] * 2 if kinds is None else kinds):
        indexer = kind.__new__(kind)
        torch.nn.Module.__init__(indexer)
        vars(indexer).update({"sampled_prefill_topk": None, **held}, layer_id=layer, index_topk=K)
        model.append(indexer)
    runner = SimpleNamespace(
        model=model,
        device=DEVICE,
        model_config=SimpleNamespace(
            hf_config={"model_type": "deepseek_v32"},
            hf_text_config=SimpleNamespace(num_hidden_layers=2),
            context_len=WIDTH,
        ),
        server_args=SimpleNamespace(pp_size=1, dcp_size=dcp_size),
        attn_backend=backend or SimpleNamespace(primary=SimpleNamespace(dsa_topk_backend=None)),
    )
    report = Report(compat.SGLANG, Choice(choice), None)
    worker.load(runner, report, lambda: None)()
    return report


@pytest.fixture(autouse=True)
def stock_until_started():
    """SGLang's second kernel compiles for many minutes, so its first is the one compared."""
    with runtime_context.get_context().override_server_args(), contextlib.ExitStack() as undo:
        undo.enter_context(envs.SGLANG_OPT_USE_TOPK_V2.override(False))
        for target in (targets.TOPK, targets.TOPK_TRANSFORM):
            undo.enter_context(target.wrapped(lambda original, *args, **kwargs: original(*args, **kwargs)))
        yield


@pytest.mark.skipif(compat.MEGAKERNEL.absent, reason="this version has none")
def test_the_megakernel_keeps_every_part():
    with runtime_context.get_context().override_server_args(enable_nvidia_megakernel=True):
        with pytest.raises(PluginError, match="the megakernel has its own"):
            start()
        reason = worker._unsupported_reason(SimpleNamespace(device="cuda"))
        assert reason == "the megakernel has its own router, indexer and activation"


def metadata(method, lengths, queries, **options):
    count = -(-WIDTH // PAGE)
    pages = torch.randperm(3 * count, generator=torch.Generator().manual_seed(0)).view(3, -1).to(ints([]))
    step = SimpleNamespace(
        page_size=PAGE,
        real_page_table=pages,
        page_table_1=(pages[..., None] * PAGE + torch.arange(PAGE).to(pages)).flatten(1),
        cu_seqlens_q=ints([0, *queries]).cumsum(0).int(),
        dsa_seqlens_expanded=ints(lengths),
        topk_indices_offset=ints(STARTS),
        token_to_batch_idx=ints(REQUESTS),
    )
    return DSAIndexerMetadata(step, method, **options)


def check(step, logits, expected, **call):
    """Ours gives `expected` in its order, and on a GPU SGLang's kernel gives the same set."""
    theirs = step.topk_transform(logits.clone(), K, **call) if DEVICE == "cuda" else None
    start()
    ours = step.topk_transform(logits, K, **call)
    assert ours.dtype == torch.int32
    assert ours.tolist() == expected
    if theirs is not None:
        assert as_sets(ours) == as_sets(theirs)


def chosen(logits, lengths, starts=None):
    starts = ints(starts or [0] * len(lengths))
    return reference.topk(logits, K, starts=starts, ends=starts + ints(lengths)).tolist()


def slots(step, ids, requests):
    table = step.attn_metadata.page_table_1.tolist()
    return [
        [-1 if i < 0 else table[request][i] for i in row] for row, request in zip(ids, requests, strict=True)
    ]


def test_the_table():
    assert tuple(vars(start().rows()[-1]).values()) == (
        "topk",
        "plugin",
        "0-1",
        f"top {K} tokens, in place of DSATopKBackend",
    )


def test_it_is_off_unless_named():
    before = DSATopKBackend.topk_transform
    assert "topk" not in [row.part for row in start(()).rows()]
    assert DSATopKBackend.topk_transform is before


@pytest.mark.parametrize("windows", [False, True])
def test_topk_func_selects_what_sglang_does(windows):
    logits, lengths, starts = scores(6), ints(LENGTHS), ints(STARTS) if windows else None
    kinds = [DSATopKBackend.TORCH, *([DSATopKBackend.SGL_KERNEL] if DEVICE == "cuda" else [])]
    theirs = [kind.topk_func(logits, lengths, K, row_starts=starts) for kind in kinds]
    start()
    ours = DSATopKBackend.SGL_KERNEL.topk_func(logits, lengths, K, row_starts=starts)
    assert ours.tolist() == chosen(logits, LENGTHS, STARTS if windows else None)
    assert [values(logits, ids, starts) for ids in theirs] == [values(logits, ours, starts)] * len(kinds)


def test_decode():
    step, logits = metadata(PAGED, [WIDTH, 0, K + 1], [1, 1, 1]), scores(3)
    expected = slots(step, chosen(logits, [WIDTH, 0, K + 1]), range(3))
    check(step, logits, expected)
    step.attn_metadata.page_table_1 = None  # As in SGLang's graphs.
    assert step.topk_transform(logits, K).tolist() == expected


@pytest.mark.parametrize("windows", [False, True])
def test_several_rows_a_request(windows):
    step, logits = metadata(PAGED, LENGTHS, QUERIES), scores(6)
    expected = slots(step, chosen(logits, LENGTHS, STARTS if windows else None), REQUESTS)
    check(step, logits, expected, ks=ints(STARTS) if windows else None)


def test_a_chunk_of_prefill_names_each_rows_request():
    step, logits = metadata(PAGED, LENGTHS, QUERIES), scores(4)
    call = {"ks": ints(STARTS[2:]), "cu_seqlens_q": ints([1] * 4), "ke_offset": ints(LENGTHS[2:])}
    expected = slots(step, chosen(logits, LENGTHS[2:], STARTS[2:]), REQUESTS[2:])
    check(step, logits, expected, batch_idx_list=ints(REQUESTS[2:]), **call)


def test_a_list_picks_requests():
    step, logits = metadata(PAGED, LENGTHS, QUERIES), scores(3)
    call = {"ks": ints(STARTS[3:]), "cu_seqlens_q": ints([1, 2]), "ke_offset": ints(LENGTHS[3:])}
    expected = slots(step, chosen(logits, LENGTHS[3:], STARTS[3:]), REQUESTS[3:])
    check(step, logits, expected, batch_idx_list=[1, 2], **call)


def test_ragged_prefill():
    logits = scores(6)
    rows = zip(chosen(logits, LENGTHS, STARTS), STARTS, strict=True)
    expected = [[i if i < 0 else i + first for i in row] for row, first in rows]
    check(metadata(RAGGED, LENGTHS, QUERIES), logits, expected, ks=ints(STARTS))


@pytest.mark.parametrize("forced", [False, True])
def test_unfused_gives_positions(forced):
    step, logits = metadata(PAGED, LENGTHS, QUERIES, force_unfused_topk=forced), scores(6)
    with envs.SGLANG_DSA_FUSE_TOPK.override(forced):
        check(step, logits, chosen(logits, LENGTHS, STARTS), ks=ints(STARTS))


@pytest.mark.gpu
@pytest.mark.parametrize(("queries", "lengths"), [([1, 1, 1], KEYS), (QUERIES, LENGTHS)])
def test_a_graph_replays_with_longer_rows(queries, lengths):
    start()
    step, logits = metadata(PAGED, [1] * len(lengths), queries), scores(len(lengths))
    held = step.attn_metadata.dsa_seqlens_expanded
    ids = replayed(lambda: step.topk_transform(logits, K), lambda: held.copy_(ints(lengths)))
    assert ids.tolist() == slots(step, chosen(logits, lengths), REQUESTS if queries == QUERIES else range(3))


@pytest.mark.parametrize(
    ("setup", "words"),
    [
        ({"kinds": [torch.nn.Module]}, "no token indexer"),
        ({"kinds": [type("Special", (targets.TOKEN_INDEXER.get(),), {})]}, "Special has kernels of its own"),
        ({"backend": object()}, "pass --attention-backend dsa"),
        ({"dcp_size": 2}, "context parallelism"),
        ({"sampled_prefill_topk": "lite_topk"}, "set SGLANG_OPT_USE_PREFILL_LITE_TOPK=0"),
    ],
)
def test_where_it_would_not_run_the_start_stops(setup, words):
    with pytest.raises(PluginError, match=f"cannot install topk.*{words}"):
        start(**setup)
