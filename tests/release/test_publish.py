"""Publishing to a stand-in Hub on loopback, and loading from there."""

import re

import huggingface_hub
import pytest

from project import PACKAGE, commit, copy_project, edit, python, save_small_checkpoint
from scripts.build import BuildError, build, read_files
from stand_in_hub import TOKEN, StandInHub

pytest.importorskip("hatchling")
pytest.importorskip("huggingface_hub", "2")

from scripts import publish, release

FORK = "someone/their-activations"
SMALL = release.Release(FORK, "v1", "abc", {"build/torch-cpu/a.py": b"new", "README.md": b"card"})


@pytest.fixture
def hub():
    hub = StandInHub()
    yield hub
    hub.close()


@pytest.fixture
def api(hub, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    return huggingface_hub.HfApi(hub.url, token=TOKEN)


@pytest.fixture
def fork(tmp_path):
    root = copy_project(tmp_path / "fork")
    config = root / "build.toml"
    config.write_text(re.sub('repo-id = ".*"', f'repo-id = "{FORK}"', config.read_text()))
    return commit(root)


def of_a_user(hub, home, **changes):
    settings = {"HF_ENDPOINT": hub.url, "HF_HOME": home}
    unset = ["HF_TOKEN", "HF_HUB_OFFLINE", "HF_HUB_CACHE", "KERNELS_CACHE", "HF_TOKEN_PATH"]
    return {**dict.fromkeys(unset), **settings, "NO_PROXY": "127.0.0.1", **changes}


KERNELIZE = f"""
import kernels, os, torch
class Act(torch.nn.SiLU):
    kernel_layer_name = "SiLU"
    def forward(self, input): return None
layer = kernels.LayerRepository({FORK!r}, layer_name="SiLU", version=1, trust_remote_code=True)
with kernels.use_kernel_mapping({{"SiLU": {{"cpu": layer}}}}):
    act = kernels.kernelize(Act(), mode=kernels.Mode.TRAINING, device="cpu")
print(act(torch.ones(1)), fa.__file__.startswith(os.environ["HF_HOME"]))
"""


def test_a_fork_publishes_and_users_load_it_online_and_then_offline(hub, fork, tmp_path):
    built = build(tmp_path / "by-nix", fork)[0]
    for other in set(built.parent.iterdir()) - {built}:
        other.rename(tmp_path / other.name)
    edit(built / "metadata.json", '"license"', '"upstream": "https://localhost/nix", "license"')
    (fork / PACKAGE / "_ops.py").write_text("ignored = True")
    maintainer = of_a_user(hub, tmp_path / "maintainer", HF_TOKEN=TOKEN)
    printed = python("-m", "scripts.publish", "--variants", built.parent, cwd=fork, **maintainer)
    assert printed.endswith("Published.\n") and TOKEN not in printed

    files = hub.files(FORK, "v1")
    places = {re.sub(r"-[\d.]+\d", "", "/".join(path.split("/")[:2])) for path in files}
    variants = ["cpu", "cuda", "rocm", "xpu", "metal", "cann", "universal"]
    assert places == {f"build/torch-{name}" for name in variants} | {
        ".gitattributes",
        "README.md",
        "benchmarks/benchmark.py",
        "dist/fused_activations-py3-none-any.whl",
        "dist/fused_activations.tar.gz",
    }
    assert read_files(built, f"build/{built.name}/").items() <= files.items()
    assert not any(b"org/" in content for path, content in files.items() if "dist/" not in path)

    card = hub.files(FORK, "main")["README.md"].decode()
    assert card.startswith("---\nlibrary_name: kernels\nlicense: apache-2.0\n---\n")
    job = re.search("```python\n(.*?)```", card, re.DOTALL)[1]
    loading = "\n".join(line for line in job.splitlines() if "get_kernel" in line)
    save_small_checkpoint(tmp_path)
    for code, offline in (job, None), (loading, 1):
        user = of_a_user(hub, tmp_path / "user", HF_HUB_OFFLINE=offline)
        printed = python("-c", code + KERNELIZE, cwd=tmp_path, **user)
        assert "tensor([0.7311]) True" in printed and (offline or "2 fused, 0 skipped" in printed)
        hub.repos.clear()


def test_stale_files_go_and_others_stay(hub, api):
    stale = ["benchmarks/benchmark_old.py", "build/torch-cpu/old.py", "build/torch-old/a.py"]
    stale += ["dist/old.whl"]
    for branch in "main", "v1", "v2":
        hub.store(FORK, branch, dict.fromkeys([*stale, "notes.md"], b"old"))
    assert publish.upload(api, SMALL) == stale
    assert hub.files(FORK, "v1") == {**SMALL.files, "notes.md": b"old"}
    assert set(hub.files(FORK, "main")) - {"README.md"} == set(hub.files(FORK, "v2")) > set(stale)


@pytest.mark.parametrize("writes", range(4))
def test_it_can_be_run_again_after_an_interruption_and_after_success(hub, api, writes):
    hub.writes_left = writes
    with pytest.raises(Exception, match="disconnected"):
        publish.upload(api, SMALL)
    hub.writes_left = 4 - writes
    for _ in range(2):
        publish.upload(api, SMALL)
        assert hub.files(FORK, "v1") == {**SMALL.files, ".gitattributes": b""}
        assert hub.files(FORK, "main")["README.md"] == b"card"


@pytest.fixture
def command(api, monkeypatch, capsys):
    """`main`, with a release that is already assembled."""
    monkeypatch.setattr(publish, "assemble", lambda root, prebuilt: SMALL)
    monkeypatch.setattr(publish, "HfApi", lambda: api)
    monkeypatch.setattr(huggingface_hub, "get_token", lambda: api.token)

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["publish", *arguments])
        publish.main()
        return capsys.readouterr().out

    return run


def test_a_dry_run_changes_nothing_and_needs_no_token_or_hub(hub, api, command):
    api.token = False
    assert f"{FORK}@v1:\n  README.md\n  build/torch-cpu\n" in command("--dry-run")
    assert not hub.repos
    hub.store(FORK, "v1", {"build/old.py": b""})
    assert "Would remove build/old.py\n" in command("--dry-run")
    assert len(hub.commits) == 1
    hub.close()
    assert "Could not ask the Hub" in command("--dry-run")


@pytest.mark.parametrize("token, message", [(False, "set HF_TOKEN"), ("hf_x", "write access")])
def test_a_missing_or_refused_token(hub, api, command, token, message):
    api.token = token
    with pytest.raises(SystemExit, match=message):
        command()
    assert not hub.repos


@pytest.mark.parametrize("path", ["README.md", f"{PACKAGE}/new.py"])
def test_a_dirty_tree_is_refused(fork, path):
    (fork / path).write_text("")
    with pytest.raises(BuildError, match=f"(?s)the tree is dirty.*{path}"):
        release.assemble(fork)


def test_a_failed_load_check_uploads_nothing(hub, fork, tmp_path):
    edit(fork / PACKAGE / "_pointwise/functional.py", '"silu"], inputs', '"relu"], inputs')
    maintainer = of_a_user(hub, tmp_path, HF_TOKEN=TOKEN)
    printed = python("-m", "scripts.publish", cwd=commit(fork), status=1, **maintainer)
    assert "the load check failed:\nChecking torch-cpu" in printed
    assert "silu_mul in torch.float32 is off by" in printed and not hub.repos


def test_variants_of_other_code_are_refused(fork, tmp_path):
    with pytest.raises(BuildError, match="holds no variant"):
        release.assemble(fork, tmp_path / "built")
    (build(tmp_path / "built", fork)[1] / "_kernels/tiling.py").unlink()
    with pytest.raises(
        BuildError, match="torch-cuda was not built from this commit: _kernels/tili"
    ):
        release.assemble(fork, tmp_path / "built")
