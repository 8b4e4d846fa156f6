"""Tests of the policy's verdicts. No host is resolved or contacted."""

import pytest

from segue.core.errors import ToolError
from segue.host.network_policy import check_address, check_host, parse_url


def is_allowed(check, *arguments, allowed_hosts=(), denied_hosts=()):
    try:
        check(*arguments, allowed_hosts=allowed_hosts, denied_hosts=denied_hosts)
    except ToolError:
        return False
    return True


@pytest.mark.parametrize(
    "address",
    [
        "127.0.0.1", "0.0.0.0", "10.1.2.3", "172.16.0.1", "192.168.1.1", "169.254.169.254",
        "100.100.100.200", "168.63.129.16", "224.0.0.1", "::1", "::", "fe80::1", "fd00::1",
        "fec0::1", "::ffff:10.0.0.1", "::10.0.0.1", "64:ff9b::a00:1", "2002:a00:1::",
    ],
)  # fmt: skip
def test_non_public_address_requires_exact_allowlist_entry(address):
    assert not is_allowed(check_address, "a.example", address)
    assert not is_allowed(check_address, "a.example", address, allowed_hosts=("*", "example"))
    assert is_allowed(check_address, "a.example", address, allowed_hosts=("A.example",))
    assert is_allowed(check_address, "a.example", address, allowed_hosts=(address,))


@pytest.mark.parametrize("address", ["93.184.216.34", "2606:4700::1", "64:ff9b::5db8:d822"])
def test_public_address_is_allowed_unless_denied(address):
    assert is_allowed(check_address, "a.example", address)
    assert not is_allowed(check_address, "a.example", address, denied_hosts=(address,))


@pytest.mark.parametrize(
    ("entry", "url", "expected_match"),
    [
        ("a.example", "https://A.Example./x", True),
        ("a.example", "https://docs.a.example:8443", True),
        ("a.example", "https://nota.example", False),
        ("a.example", "https://a.example.b.example", False),
        ("*.a.example", "https://a.example", False),
        ("*.a.example", "https://b.a.example", True),
        ("https://a.example:443/", "http://a.example", True),
        ("bücher.example", "https://xn--bcher-kva.example", True),
        ("[::1]", "http://[0:0::1]:80", True),
    ],
)
def test_host_list_entry_matches_domain_and_subdomains(entry, url, expected_match):
    host = parse_url(url).host
    assert is_allowed(check_host, host, allowed_hosts=(entry,)) == expected_match
    assert (
        is_allowed(check_host, host, allowed_hosts=("*",), denied_hosts=(entry,)) != expected_match
    )


@pytest.mark.parametrize(
    "url",
    [
        "a.example", "file:///notes", "http://", "http://a.example:99999", "http://u:p@a.example",
        "http://a.example\\@b.example", "http://a%2eexample", "http://[::1", "http://a..example",
    ],
)  # fmt: skip
def test_invalid_url_is_rejected(url):
    with pytest.raises(ToolError):
        parse_url(url)


def test_url_is_normalized():
    assert parse_url(" HTTP://A.example?q=a b%21#top").text == "http://a.example/?q=a%20b%21"
