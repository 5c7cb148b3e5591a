"""`cmake --install` of this build, and what is said of a library that is missing."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from kvlane._libraries import _package_of
from support import ROOT


def run(*command, status=0, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """Moved after the install, as a distribution's package is."""
    staged = tmp_path_factory.mktemp("install") / "staged"
    run("cmake", "--install", ROOT / "build", "--prefix", staged)
    return staged.rename(staged.with_name("pre fix"))


@pytest.fixture
def project(tmp_path):
    [text] = re.findall(
        r"^```cmake\n(.*?)^```", (ROOT / "docs/engines.md").read_text(), re.S | re.M
    )
    (tmp_path / "CMakeLists.txt").write_text(text)
    shutil.copy(ROOT / "examples/hand_off.cc", tmp_path)
    return tmp_path


def test_a_separate_project_finds_the_package(prefix, project):
    run("cmake", "-S", project, "-B", project / "build", "-GNinja", f"-DCMAKE_PREFIX_PATH={prefix}")
    commands = run("cmake", "--build", project / "build", "--verbose")
    assert str(ROOT) not in commands
    assert run(project / "build/hand_off") == run(ROOT / "build/examples/hand_off_example") != ""
    assert run(prefix / "bin/kvlane", "--version") == run(ROOT / "build/kvlane", "--version")


def test_the_package_names_what_it_lacks(prefix, project):
    flags = [f"-DCMAKE_PREFIX_PATH={prefix}", "-DCMAKE_DISABLE_FIND_PACKAGE_spdlog=ON"]
    said = run("cmake", "-S", project, "-B", project / "build", "-GNinja", *flags, status=1)
    assert "spdlog (libspdlog-dev)" in " ".join(said.split())


@pytest.mark.skipif(not shutil.which("dpkg"), reason="it asks dpkg")
def test_each_library_has_the_package_that_would_be_named():
    dynamic = run("readelf", "--dynamic", ROOT / "build/kvlane")
    needed = re.findall(r"NEEDED.*\[(lib(?!gcc_s|m\.)\S+)\.so\.(\S+)\]", dynamic)
    assert ("libcrypto", "3") in needed
    # A package may go by a name that it provides.
    listed = run("dpkg-query", "--show", "--showformat=${Package} ${Provides}\n")
    assert {_package_of(*library) for library in needed} <= set(re.split(r"[\s,]+", listed))


@pytest.mark.parametrize(
    ("binary", "renamed", "packages"),
    [
        ("_core*", {"libcrypto.so.3": "libcrypto.so.9"}, "libssl9"),
        ("_core*", {"libpcre2-8.so.0": "libpcre2-8.so.9"}, "libpcre2-8-9"),
        ("bin/kvlane", {"libopenblas.so.0": "libopenblas.so.9"}, "libopenblas9"),
        ("bin/kvlane", {"libucp.so.0": "libucp.so.9", "libucs.so.0": "libucs.so.9"}, "libucx9"),
    ],
)
def test_a_missing_library_is_named_with_its_package(tmp_path, binary, renamed, packages):
    package = shutil.copytree(ROOT / "build/python/kvlane", tmp_path / "kvlane")
    (package / "bin").mkdir()
    shutil.copy(ROOT / "build/kvlane", package / "bin")
    [path] = package.glob(binary)
    contents = path.read_bytes()
    for old, new in renamed.items():
        contents = contents.replace(old.encode(), new.encode())
    path.write_bytes(contents)

    script = "from kvlane._command import main; main()"
    said = run(sys.executable, "-c", script, status=1, env=os.environ | {"PYTHONPATH": tmp_path})
    assert said.endswith(f"apt-get install {packages}\n")
    assert all(name in said for name in renamed.values())
