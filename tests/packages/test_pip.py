"""Both ways to install with pip, each into a clean environment outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

WHEEL = os.environ["KVLANE_TEST_WHEEL"]


@pytest.fixture
def run(tmp_path):
    """Runs a command with only the new environment and the system on its path."""
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    environment = {
        k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "LD_LIBRARY_PATH")
    }
    # pip clones into TMPDIR. Seen from there, the sources are those that ccache knows.
    environment |= {"TMPDIR": tmp_path, "CCACHE_BASEDIR": tmp_path, "UCX_NET_DEVICES": "lo"}
    environment["PATH"] = f"{tmp_path}/env/bin:{environment['PATH']}"

    def run(*command, status=0):
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    run("pip", "install", "pip>=23.1")
    return run


@pytest.mark.parametrize("source", [WHEEL, f"git+{ROOT.as_uri()}"], ids=["wheel", "git"])
def test_the_module_and_the_command_work(run, source, readme_example):
    run("pip", "install", "-Cbuild-dir=build", "-Ccmake.define.KVLANE_WERROR=true", source)
    assert "Requires: \n" in run("pip", "show", "kvlane")
    version = run("python", "-c", "import kvlane; print(kvlane.__version__)")
    assert version.strip() in run("kvlane", "--version")
    assert "GB/s" in run("kvlane", "demo")
    assert "network        works" in run("kvlane", "doctor")
    assert "no-such-model" in run("kvlane", "weights", "inspect", "no-such-model", status=1)
    assert "No module named 'vllm'" in run("python", "-c", "import kvlane.vllm", status=1)
    run("pip", "install", "numpy")
    run("python", "-c", readme_example)


def test_the_systems_ucx_is_taken_only_if_it_knows_rdma_or_cuda(run, tmp_path):
    run("pip", "install", WHEEL)
    loaded = "import kvlane; print(open('/proc/self/maps').read())"

    def taken(*settings):
        named = re.search(r"ucx .*, from (\S+)", run("env", *settings, "kvlane", "doctor"))[1]
        mapped = set(
            re.findall(r"\S+/libuc[mpst]\.so\S+", run("env", *settings, "python", "-c", loaded))
        )
        assert {Path(file).parent for file in mapped} == {Path(named).resolve().parent}
        return Path(named).parent

    system = taken()
    assert (system / "ucx/libuct_ib.so.0").exists()
    (plain := tmp_path / "plain").mkdir()
    for library in system.glob("libuc[mpst].so.0"):
        shutil.copy(library, plain)
    assert taken(f"LD_LIBRARY_PATH={plain}").match("site-packages/kvlane/ucx")

    # One that the process has already is kept, whatever it knows.
    early = f"import ctypes; ctypes.CDLL('libucp.so.0'); {loaded}"
    assert "kvlane/ucx" not in run("env", f"LD_LIBRARY_PATH={plain}", "python", "-c", early)


@pytest.mark.skipif(not shutil.which("micromamba"), reason="it needs micromamba")
def test_the_wheel_runs_on_the_ucx_that_the_docs_install(run, tmp_path):
    run("pip", "install", WHEEL)
    [script] = re.findall(r"```sh\n(micromamba .*?)```", (ROOT / "docs/vllm.md").read_text(), re.S)
    assert re.search(r"ucx +1\.22", run("bash", "-ec", script))
    modules = {path.name for path in tmp_path.glob("ucx/lib/ucx/*.so.0")}
    assert {"libuct_cuda.so.0", "libuct_ib.so.0"} <= modules
