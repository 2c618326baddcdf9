import resource

import pytest
from safetensors import safe_open
from safetensors.torch import load_file
from tokenizers import Tokenizer

from minimax_plugin import load_config
from minimax_plugin.formats import dequantize_checkpoint
from minimax_plugin.tools.cli import main
from minimax_plugin.tools.tiny import write_tiny


def test_the_seed_decides_the_weights(tiny, tmp_path):
    (tmp_path / "empty").mkdir()
    assert main(["tiny", "m3", str(tmp_path / "empty")]) == 0
    assert main(["tiny", "M3", str(tmp_path / "new" / "other"), "--seed", "1"]) == 0
    first, same, other = (
        (folder / "model.safetensors").read_bytes()
        for folder in (tiny["m3"], tmp_path / "empty", tmp_path / "new/other")
    )
    assert (first == same, first == other) == (True, False)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["empty", "new"]


def test_published_names_and_real_geometry(tiny, tmp_path):
    with safe_open(tiny["m3"] / "model.safetensors", "pt") as weights:
        layer = "language_model.model.layers.1"
        assert weights.get_slice(f"{layer}.block_sparse_moe.experts.127.w1.weight").get_shape() == [128, 256]
        assert weights.get_slice(f"{layer}.block_sparse_moe.e_score_correction_bias").get_dtype() == "F32"
        assert weights.get_slice(f"{layer}.self_attn.index_q_proj.weight").get_shape() == [512, 256]
    main(["tiny", "m3", str(tmp_path), "--index-heads", "1"])
    assert load_config(tmp_path).indexer.heads == 1


@pytest.mark.parametrize(
    ("family", "experts", "named", "error", "also"),
    [
        ("m3", "fp8", "fp8", 0.03, False),
        ("m2", "int4", "int4", 0.11, False),
        ("m2", "fp8_block", "fp8", 0.03, True),
        ("m3", "mxfp8", "mxfp8", 0.03, True),
        ("m3", "nvfp4", "nvfp4", 0.11, True),
        ("m2", "nvfp4", "nvfp4", 0.11, False),
    ],
)
def test_quantised_experts_stand_for_the_same_weights(tiny, tmp_path, family, experts, named, error, also):
    """With `also`, the attention and the dense layers are quantised too, as in the published checkpoint."""
    assert main(["tiny", family, str(tmp_path), "--experts", experts]) == 0
    assert load_config(tmp_path).quantization.experts == named
    read, drawn = (
        dequantize_checkpoint(load_file(tmp_path / "model.safetensors")),
        load_file(tiny[family] / "model.safetensors"),
    )
    assert read.keys() == drawn.keys()
    for name, weight in drawn.items():
        distance = (read[name].float() - weight.float()).norm() / weight.float().norm()
        other_linear = "_proj." in name and "vision" not in name
        assert 0 < distance < error if "experts." in name or (also and other_linear) else distance == 0
    if experts == "nvfp4":
        stored = load_file(tmp_path / "model.safetensors")
        expert = next(name for name in stored if name.endswith("w1.weight")).removesuffix("w1.weight")
        assert stored[f"{expert}w1.weight_scale_2"] == stored[f"{expert}w3.weight_scale_2"]
        assert all(stored[f"{expert}{matrix}.input_scale"] > 0 for matrix in ("w1", "w2", "w3"))


def test_an_unknown_format_is_named(tmp_path):
    with pytest.raises(ValueError, match="one of bf16, fp8, int4, fp8_block, mxfp8, nvfp4, got 'fp4'"):
        write_tiny("m3", tmp_path, experts="fp4")


def test_any_text_survives_the_tokenizer(tiny):
    tokenizer, text = Tokenizer.from_file(str(tiny["m2"] / "tokenizer.json")), "Grüße, 世界!\n\t$(x) 🙂"
    assert tokenizer.decode(tokenizer.encode(text).ids) == text
    assert tokenizer.get_vocab_size() == 512


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["m2", "."], "not an empty folder"),
        (["m2", "mine"], "not an empty folder"),
        (["m2", "x", "--index-heads", "1"], "no indexer"),
    ],
)
def test_nothing_is_overwritten(tmp_path, monkeypatch, capsys, arguments, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine").write_text("keep")
    assert main(["tiny", *arguments]) == 2
    assert words in capsys.readouterr().err
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("mine", "keep")]


def test_an_empty_folder_needs_no_writable_parent(tmp_path):
    (tmp_path / "empty").mkdir()
    tmp_path.chmod(0o555)
    untouched = tmp_path.stat().st_mtime_ns  # Root could write there all the same.
    try:
        assert main(["tiny", "m3", str(tmp_path / "empty")]) == 0
        assert tmp_path.stat().st_mtime_ns == untouched
    finally:
        tmp_path.chmod(0o755)
    assert load_config(tmp_path / "empty").family == "m3"
    assert all(file.is_file() for file in (tmp_path / "empty").iterdir())


@pytest.mark.parametrize(("most_bytes", "exists"), [(100, True), (2**20, False)])
def test_a_write_that_fails_gives_one_line_and_leaves_nothing(tmp_path, capsys, most_bytes, exists):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, limits[1]))
    try:
        code = main(["tiny", "m3", str(tmp_path if exists else tmp_path / "new")])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    (line,) = capsys.readouterr().err.splitlines()
    assert (code, f"cannot write to {tmp_path}" in line, "File too large" in line) == (2, True, True)
    assert list(tmp_path.iterdir()) == []
