import re

import pytest

from sartor import __version__
from sartor.cli import COMMANDS


@pytest.mark.parametrize("command", [(), *zip(COMMANDS)], ids=" ".join)
def test_every_command_has_help_without_types(sartor, command):
    short, long = sartor(*command, "-h"), sartor(*command, "--help")
    assert (short.status, short.err) == (0, "")
    assert short == long
    assert f"usage: {' '.join(['sartor', *command])} " in short.out.lower()
    assert not re.findall(r"<\w.*>|\b(?:TEXT|INTEGER|FLOAT|PATH|BOOLEAN)\b", short.out)


def test_the_main_help_lists_every_command(sartor):
    assert set(COMMANDS) <= set(re.findall(r"^  (\S+)", sartor("-h").out, re.M))


def test_the_version_is_the_packages(sartor):
    done = sartor("--version")
    assert (done.status, done.out) == (0, f"sartor {__version__}\n")
