"""The package and its build agree on the version."""

from pathlib import Path

import pytest

import sartor


def test_the_build_takes_its_version_from_the_package():
    metadata = pytest.importorskip("hatchling.metadata.core")
    plugins = pytest.importorskip("hatchling.plugin.manager")
    project = metadata.ProjectMetadata(str(Path(__file__).parents[1]), plugins.PluginManager())
    assert project.version == sartor.__version__
