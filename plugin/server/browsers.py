"""Keeping web pages out. Any page that the user opens can send requests to this machine."""

import ipaddress
import re
from collections.abc import Collection

from starlette.datastructures import Headers

from pagedcl.errors import InputError
from pagedcl.server.errors import ApiError

# A page may post these without the browser asking first. So may it a form, but `curl -d` sends that type.
_NEVER_JSON = ("text/plain", "multipart/form-data")
_LOCAL_NAME = r"(.+\.)?localhost|host\.(docker|containers)\.internal"  # public DNS has none of these


class BrowserGuard:
    """With `hosts`, the server answers only to those names, to local ones and to IP addresses."""

    def __init__(self, origins: Collection[str], hosts: Collection[str] | None) -> None:
        if isinstance(origins, str) or isinstance(hosts, str):
            raise InputError("allowed origins and hosts are lists of strings")
        self.origins = {origin.lower().removesuffix("/") for origin in origins}
        for origin in self.origins:
            if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*\s]+", origin):
                raise InputError(f"an origin is * or such as http://localhost:3000, not {origin!r}")
        for host in hosts or ():
            if "/" in host:
                raise InputError(f"a host is a name such as llm.example.com, not {host!r}")
        self._hosts = None if hosts is None else {_name_in(host) for host in hosts}

    def check(self, method: str, headers: Headers) -> None:
        # A page can have its own domain resolve to this machine. Then the host is that domain.
        host = headers.get("host", "localhost")
        is_ours = self._is_ours(_name_in(host))
        if self._hosts is not None and not is_ours:
            raise ApiError(403, f"the host {host!r} is not allowed; see --allow-host", "host_not_allowed")
        # Browsers name the page in each POST, and in each request whose answer another site may read.
        own_pages = {f"http://{host}", f"https://{host}"} if is_ours else set()
        for origin in headers.getlist("origin"):
            if not {origin, "*"} & (self.origins | own_pages):
                message = f"the origin {origin!r} is not allowed; see --allow-origin"
                raise ApiError(403, message, "origin_not_allowed")
        if method == "POST" and headers.get("content-type", "").lower().startswith(_NEVER_JSON):
            raise ApiError(415, "send the body as Content-Type: application/json", "unsupported_media_type")

    def _is_ours(self, name: str) -> bool:
        try:
            ipaddress.ip_address(name)
        except ValueError:
            return name in (self._hosts or ()) or bool(re.fullmatch(_LOCAL_NAME, name))
        return True


def _name_in(host: str) -> str:
    return re.sub(r":\d+$", "", host).lower().strip("[]").removesuffix(".")
