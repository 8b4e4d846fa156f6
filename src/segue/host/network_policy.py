"""URL parsing and the allow and deny checks for hosts and IP addresses. Performs no I/O."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from ipaddress import IPv6Address, ip_address, ip_network
from urllib.parse import quote, urlsplit

from msgspec import Struct

from segue.core.errors import ToolError

_NAT64_NETWORK = "64:ff9b::/96"
_AZURE_HOST_ADDRESS = "168.63.129.16"  # a public address that routes to the Azure VM's host


class NormalizedUrl(Struct, frozen=True):
    text: str  # rebuilt from its components, so that every parser finds the same host
    host: str


def parse_url(url: str) -> NormalizedUrl:
    try:
        parts = urlsplit(url.strip())
        host = (parts.hostname or "").encode("idna").decode().lower().removesuffix(".")
        port = "" if parts.port is None else f":{parts.port}"
        authority = f"[{IPv6Address(host)}]" if ":" in host else host
        path_and_query = quote(
            (parts.path or "/") + (parts.query and f"?{parts.query}"), "%/?:@!$&'()*+,;="
        )
    except ValueError as error:
        raise ToolError(f"Invalid URL {url!r}: {error}.") from None
    if parts.scheme not in ("http", "https") or not re.fullmatch(r"[a-z0-9_.:-]+", host):
        raise ToolError(f"{url!r} is not an http:// or https:// URL.")
    if "@" in parts.netloc:
        raise ToolError(f"The URL for host {host} must not contain a user name or password.")
    return NormalizedUrl(f"{parts.scheme}://{authority}{port}{path_and_query}", host)


def check_host(host: str, *, allowed_hosts: Sequence[str], denied_hosts: Sequence[str]) -> None:
    """Raise `ToolError` if `denied_hosts` or a non-empty `allowed_hosts` excludes `host`.

    Call this before DNS resolution, because the query itself reaches the domain's name server.
    """
    if _matches_host_list(denied_hosts, host):
        raise ToolError(f"{host} is in denied_hosts, under [tools.fetch].")
    if allowed_hosts and not _matches_host_list(allowed_hosts, host):
        raise ToolError(f"{host} is not in allowed_hosts, under [tools.fetch].")


def check_address(
    host: str, address: str, *, allowed_hosts: Sequence[str], denied_hosts: Sequence[str]
) -> None:
    if _matches_host_list(denied_hosts, address):
        raise ToolError(
            f"{host} resolves to {address}, which is in denied_hosts, under [tools.fetch]."
        )
    # Only an exact match counts: the owner of a subdomain can point it to any address.
    allowlist_matches = {_normalize_host(entry) for entry in allowed_hosts} & {
        _normalize_host(host),
        _normalize_host(address),
    }
    if not allowlist_matches and not _is_public_address(address):
        raise ToolError(
            f"{host} resolves to {address}, which is not a public address. The user can add it to"
            " allowed_hosts, under [tools.fetch]."
        )


def _matches_host_list(entries: Sequence[str], host: str) -> bool:
    host = _normalize_host(host)
    return any(
        fnmatchcase(host, pattern) or host.endswith(f".{pattern}")
        for pattern in map(_normalize_host, entries)
    )


def _normalize_host(name: str) -> str:
    """Return the canonical form of the host `name`, which may be a URL or include a port."""
    name = name.strip().lower()
    try:
        if name.count(":") < 2 or "/" in name or "[" in name:
            name = urlsplit(name if "//" in name else f"//{name}").hostname or ""
        name = name.strip(".").encode("idna").decode()
        address = ip_address(name)
    except ValueError:
        return name
    return str(getattr(address, "ipv4_mapped", None) or address)


def _is_public_address(address_text: str) -> bool:
    address = ip_address(address_text)
    if isinstance(address, IPv6Address):
        if address in ip_network(_NAT64_NETWORK):
            return _is_public_address(str(ip_address(address.packed[-4:])))
        if embedded_ipv4 := address.ipv4_mapped or address.sixtofour:
            return _is_public_address(str(embedded_ipv4))
        if address.is_site_local:
            return False
    is_special_purpose = (
        address.is_multicast or address.is_reserved or address_text == _AZURE_HOST_ADDRESS
    )
    return address.is_global and not is_special_purpose
