"""Tests that the declared dependencies select versions that have wheels."""

import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parent.parent
LAST_INTEL_MAC_WHEEL_VERSION = "48.0.1"


def get_specifiers(lines, name, environment):
    requirements = (Requirement(line) for line in lines if line.startswith(name))
    return [r.specifier for r in requirements if not r.marker or r.marker.evaluate(environment)]


@pytest.mark.parametrize(
    ("platform", "machine", "should_be_capped"),
    [("darwin", "x86_64", True), ("darwin", "arm64", False), ("linux", "x86_64", False)],
)
def test_cryptography_is_capped_only_on_intel_macs(platform, machine, should_be_capped):
    environment = {"sys_platform": platform, "platform_machine": machine}
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    constraints = (ROOT / "constraints.txt").read_text().splitlines()
    specifiers = get_specifiers(dependencies, "cryptography", environment)
    ((pin,),) = get_specifiers(constraints, "cryptography", environment)
    assert all(pin.version in specifier for specifier in specifiers)
    assert any("49.0.0" not in specifier for specifier in specifiers) == should_be_capped
    assert (pin.version == LAST_INTEL_MAC_WHEEL_VERSION) == should_be_capped
