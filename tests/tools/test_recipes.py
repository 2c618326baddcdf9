import json
import shlex
import subprocess

import pytest

from minimax_plugin.tools import secrets
from minimax_plugin.tools.cli import main
from minimax_plugin.tools.smoke.launch import default_recipe
from minimax_plugin.tools.smoke.recipe import load_recipe, shipped

BASE = 'engine = "vllm"\nmodel = "some/name"\n'


@pytest.fixture
def dry_run(tmp_path, capsys):
    def run(text, *flags, encoding="utf-8"):
        (tmp_path / "mine.toml").write_text(text, encoding=encoding)
        code = main(["smoke", str(tmp_path / "mine.toml"), "--dry-run", *flags])
        return code, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize("name", shipped())
def test_each_recipe_says_what_it_is_and_whether_it_has_run(name):
    recipe = load_recipe(name)
    assert recipe.about
    assert recipe.has_run.startswith(("Yes", "No"))
    assert name.endswith(recipe.engine)


@pytest.mark.parametrize("name", shipped())
def test_no_recipe_runs_a_checkpoints_own_code(name):
    assert "trust-remote-code" not in load_recipe(name).flags


def test_the_recipes_for_drafts_and_expert_parallelism():
    flags = load_recipe("m3-mxfp8-eagle3-vllm").flags
    assert (flags["kv-cache-dtype"], flags["speculative-config"]["method"]) == ("fp8", "eagle3")
    assert load_recipe("m2.7-fp8-ep-vllm").flags["enable-expert-parallel"]
    flags = load_recipe("m2.7-fp8-ep-sglang").flags
    assert flags["ep-size"] == flags["tp-size"]


def test_list(capsys):
    assert main(["smoke", "--list"]) == 0
    assert "m3-nvfp4-sglang\n" in capsys.readouterr().out


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_flags_become_arguments_and_text_stays_text(dry_run, encoding):
    flags = 'a = 1\nb = true\nc = false\nd = [1, "x"]\ne = { f = true }\n"--g" = "$(touch é); `x`"\n'
    text = f'{BASE}[flags]\n{flags}[environment]\nH = "i j"\n'.replace("\n", "\r\n")
    code, printed = dry_run(text, "--plugin", "minimax:router", "--", "--last", encoding=encoding)
    words = shlex.split(printed)
    assert (code, words[:6]) == (0, ["H=i j", "vllm", "serve", "some/name", "--plugin", "minimax:router"])
    rest = ["--a", "1", "--b", "--d", "1", "x", "--e", '{"f": true}', "--g", "$(touch é); `x`", "--last"]
    assert words[10:] == rest


def test_a_recipe_extends_another_and_finds_a_model_beside_it(tmp_path):
    (tmp_path / "weights").mkdir()
    (tmp_path / "a.toml").write_text('extends = "tiny-m3-vllm"\nmodel = "weights"\nflags.max_num_seqs = 2\n')
    recipe = load_recipe(str(tmp_path / "a.toml"))
    assert (recipe.model, recipe.has_run) == (str(tmp_path / "weights"), "The recipe does not say.")
    assert (recipe.flags["max-num-seqs"], recipe.flags["block-size"]) == (2, 128)


def test_an_accuracy_table_is_extended_too(tmp_path):
    (tmp_path / "a.toml").write_text('extends = "gsm8k-m2.7-vllm"\naccuracy.limit = 50\n')
    accuracy = load_recipe(str(tmp_path / "a.toml")).accuracy
    assert (accuracy.task, accuracy.published, accuracy.limit) == ("gsm8k_cot", 0.92, 50)


def test_secrets_are_not_shown_and_our_own_flags_are_not_overridden(dry_run):
    assert dry_run(BASE + 'environment.HF_TOKEN = "hf_1"')[1].startswith("HF_TOKEN=... vllm")
    assert dry_run(BASE, "--", "--port=80") == (
        2,
        "minimax-plugin smoke: smoke sets --port itself, so it cannot follow --\n",
    )


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ('flags.hf-token = "s3cret"', []),
        ('flags.hf_token = ["s3cret", "s3cret-too"]', []),
        ('flags.model-loader-extra-config = { secret_key = "s3cret-of-a-bucket" }', []),
        ('environment.HTTPS_PROXY = "http://me:s3cret@127.0.0.1:9"', []),
        ('environment.https_proxy = "me:s3cret@127.0.0.1:9"', []),
        ('environment.AWS_ACCESS_KEY_ID = "s3cret"', []),
        ("", ["--", "--hf-token", "s3cret"]),
        ("", ["--json", "--", "--hf_token=s3cret"]),
    ],
)
def test_a_secret_is_masked_wherever_it_is_given(dry_run, monkeypatch, text, flags):
    monkeypatch.setattr(secrets, "_remembered", set())
    code, printed = dry_run(f"{BASE}flags.max-num-batched-tokens = 8192\n{text}", *flags)
    assert (code, "s3cret" in printed, "--max-num-batched-tokens 8192" in printed) == (0, False, True)


def test_a_secret_is_masked_where_the_dashes_were_forgotten(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["smoke", "tiny-m3-vllm", "--hf-token", "forgotten-s3cret"])
    assert "unrecognized arguments: --hf-token ****************\n" in capsys.readouterr().err


def test_a_printed_command_is_one_line_that_a_shell_reads_back(dry_run):
    value = "\x1b[2J\n'$(x)' \\n"
    printed = dry_run(f"{BASE}flags.a = {json.dumps(value)}")[1]
    assert printed.removesuffix("\n").isprintable()
    script = 'vllm() { printf %s "${@: -1}"; }; ' + printed
    assert subprocess.run(["bash", "-c", script], capture_output=True, text=True).stdout == value


def test_a_checkpoints_text_cannot_steer_the_terminal(tmp_path, capsys):
    (tmp_path / "\x1b[2J\n").mkdir()
    (tmp_path / "\x1b[2J\n" / "config.json").write_text(json.dumps({"model_type": "\x1b[2J\npassed"}))
    assert main(["smoke", "--engine", "vllm", "--model", str(tmp_path / "\x1b[2J\n")]) == 2
    assert capsys.readouterr().err.removesuffix("\n").isprintable()


def test_a_long_chain_of_recipes_is_refused(dry_run, tmp_path):
    (tmp_path / "0.toml").write_text(BASE)
    for number in range(1, 1200):
        (tmp_path / f"{number}.toml").write_text(f'extends = "{number - 1}"')
    assert dry_run('extends = "30"')[0] == 0
    code, printed = dry_run('extends = "1199"')
    assert (code, "over 32 recipes are chained by extends, from mine.toml" in printed) == (2, True)


def test_a_folder_wins_over_a_tiny_models_name(dry_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "serve tiny-m3 " in dry_run(BASE, "--model", "M3")[1]
    (tmp_path / "tiny-m3").mkdir()
    assert f"serve {tmp_path / 'tiny-m3'} " in dry_run(BASE, "--model", "tiny-m3")[1]


def test_an_accuracy_recipe_has_two_commands(capsys):
    assert main(["smoke", "gsm8k-m2.7-sglang", "--dry-run", "--json", "--model", "/my/copy"]) == 0
    off, on = json.loads(capsys.readouterr().out)["commands"]
    assert on.startswith("sglang serve --model-path /my/copy --plugin minimax")
    assert "--plugin" not in off


def test_two_nodes(dry_run):
    text = 'extends = "m3-two-nodes-vllm"'
    assert "give --head" in dry_run(text)[1]
    assert "--headless" not in dry_run(text, "--head", "first")[1]
    printed = dry_run(text, "--head", "first", "--node-rank", "1")[1]
    assert "--nnodes 2 --node-rank 1 --master-addr first --master-port 29500 --headless" in printed


def test_a_real_checkpoint_does_not_get_the_tiny_ones_limits(tiny, tmp_path):
    (tmp_path / "config.json").write_text((tiny["m3"] / "config.json").read_text())
    assert "max-num-seqs" in default_recipe("vllm", str(tiny["m3"]))[0].flags
    flags = default_recipe("vllm", str(tmp_path))[0].flags
    assert (flags["block-size"], flags["reasoning-parser"]) == (128, "minimax_m3")
    assert not {"kv-cache-memory-bytes", "trust-remote-code"} & set(flags)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (BASE + "ready_second = 5", "unknown key 'ready_second'; did you mean 'ready_seconds'?"),
        (BASE + '[accuracy]\ntask = "t"\nshot = 5', "unknown key 'shot' in [accuracy]"),
        (BASE + "[accuracy]\nshots = 5", "task is missing"),
        (
            BASE + '[accuracy]\ntask = "t"\npublished = 92',
            "published must be less than or equal to 1, got 92",
        ),
        (BASE + "nodes = 0", "nodes must be greater than or equal to 1"),
        (BASE + "nodes = 1.5", "nodes must be a valid integer"),
        (BASE + "ready_seconds = true", "ready_seconds must be a valid integer"),
        (BASE + "accuracy = 0.9", "accuracy must be a table"),
        (BASE + 'plugin = "minimax:rooter"', "unknown part 'rooter'"),
        (BASE + 'flags = "--a 1"', "flags must be a table"),
        (BASE + "[flags]\nport = 80", "smoke sets --port itself"),
        (BASE + "[flags]\nready_seconds = 5", "move it above [flags]"),
        (BASE + "[flags]\nrevision = 2026-01-01", "put it in quotes"),
        (BASE + '[environment]\nMINIMAX_PLUGIN = "0"', "smoke sets MINIMAX_PLUGIN itself"),
        ('engine = "tgi"\nmodel = "m"', "engine must be 'vllm', 'sglang' or 'transformers'"),
        ('engine = "vllm"\nmodel = "~no-such-user/m"', "home directory"),
        ('engine = "vllm"', "model is missing"),
        (BASE + "[flags]\nfoo-bar = 1\nfoo_bar = 2", "in flags, foo-bar and foo_bar are both --foo-bar"),
        (BASE + '[flags]\na = 1\n"--a" = 2', "are both --a"),
        pytest.param(BASE + "flags.a = " + "[" * 10**5, "nested too deep", id="nested"),
        pytest.param(BASE + "#" * 2**20, "over 1 MiB", id="large"),
        ("engine = vllm", "not valid TOML"),
        ('extends = "mine"', "it extends itself"),
    ],
)
def test_a_mistake_gets_one_line_that_names_it(dry_run, text, words):
    code, printed = dry_run(text)
    assert (code, printed.count("\n")) == (2, 1)
    assert "mine.toml: " in printed
    assert words in printed


def test_an_unknown_recipe(capsys):
    assert main(["smoke", "tiny-m3-vlm"]) == 2
    assert "did you mean 'tiny-m3-vllm'?" in capsys.readouterr().err
