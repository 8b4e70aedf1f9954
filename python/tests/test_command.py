"""The `polyrail` command that the package installs."""

import os
import signal
import subprocess
import sys

import pytest

import polyrail


def command(*arguments, **environment):
    arguments = [sys.executable, "-m", "polyrail", *arguments]
    return subprocess.run(arguments, env={**os.environ, **environment}, capture_output=True, text=True)


def test_the_rust_command_is_there():
    assert polyrail.__version__ in command("--version").stdout
    assert "compat" in command("--help").stdout
    assert "polyrail compat run -- CMD" in command("help", "compat", "run").stdout


def test_the_drop_ins_win_over_installed_originals(tmp_path):
    for package in "nixl", "nixl_cu12", "mooncake":
        (tmp_path / package).mkdir()
        (tmp_path / package / "__init__.py").write_text("raise SystemExit('the original was imported')")
    (tmp_path / "nixl-0.9.dist-info").mkdir()
    (tmp_path / "nixl-0.9.dist-info" / "METADATA").write_text("Name: nixl\nVersion: 0.9\n")
    (tmp_path / "nixl-0.9.dist-info" / "top_level.txt").write_text("nixl\n")
    (tmp_path / "neighbour.py").touch()
    # vLLM's version check makes these two calls.
    code = """
import nixl_cu12._api, nixl._api, mooncake.engine, neighbour
from importlib.metadata import packages_distributions, version
for package in "nixl", "nixl_rocm", "mooncake":
    print(version(packages_distributions()[package][0]))
"""
    through_a_shell = "sh", "-c", '"$@"', "sh", sys.executable, "-c", code
    result = command("compat", "run", "--", *through_a_shell, PYTHONPATH=str(tmp_path))
    assert result.stdout.split() == ["1.5.2+polyrail", "1.5.2+polyrail", "0.3.13.post1+polyrail"], result.stderr


def test_the_opt_out_reaches_the_program_and_contradicts_a_token():
    show = "--", "sh", "-c", 'printf "%s" "$POLYRAIL_NO_TOKEN"'
    assert [command("compat", "run", *flags, *show).stdout for flags in ([], ["--no-token"])] == ["", "1"]
    result = command("compat", "run", "--no-token", *show, POLYRAIL_TOKEN="secret")
    assert result.returncode == 2 and "contradicts POLYRAIL_TOKEN" in result.stderr


def test_the_program_need_not_have_polyrail_installed():
    code = "from nixl import nixl_agent; print(nixl_agent('alone').name)"
    assert command("compat", "run", "--", sys.executable, "-S", "-c", code).stdout == "alone\n"


def test_the_program_keeps_its_arguments_status_and_signals():
    result = command("compat", "run", "--", "sh", "-c", 'printf "%s|" "$@"; exit 9', "sh", "--", "--help", "a b")
    assert (result.returncode, result.stdout) == (9, "--|--help|a b|")
    assert command("compat", "run", "sh", "-c", "kill -PIPE $$").returncode == -signal.SIGPIPE


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [([], 2, "run"), (["run", "--"], 2, "name a program"), (["run", "--", "no\x1bsuch"], 127, r"'no\x1bsuch'")],
)
def test_bad_usage(arguments, status, cause):
    result = command("compat", *arguments)
    assert result.returncode == status
    assert cause in result.stderr
