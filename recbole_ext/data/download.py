"""One file over HTTP. A download that breaks off goes on where it stopped, also in a later command."""

import hashlib
import os
import ssl
from importlib import metadata
from pathlib import Path

import httpx
import tenacity
import truststore

from recbole_ext.progress import Progress

_TIMEOUT = 60  # Seconds of silence.
_ATTEMPTS, _LONGEST_WAIT = 6, 300
_WAIT = tenacity.wait_exponential(max=30)


class CertificateError(OSError):
    """The server's certificate was refused, which another attempt would not change."""


class ProxyError(OSError):
    """A proxy variable is wrong, which another attempt would not change."""


def _refused_certificate(error: BaseException | None) -> BaseException | None:
    """httpx reports it as any other failed connection. httpcore clears the cause, but leaves the context."""
    while error and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__cause__ or error.__context__
    return error


def _may_pass(error: BaseException) -> bool:
    if isinstance(error, httpx.HTTPStatusError):
        return error.response.is_server_error or error.response.status_code in (408, 416, 429)
    return isinstance(error, httpx.TransportError) and not _refused_certificate(error)


def md5_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()


def _attempt(client: httpx.Client, url: str, partial: Path, version: Path, progress: Progress) -> None:
    """`version` holds the ETag or the date of the file that `partial` is the start of."""
    have = partial.stat().st_size if partial.exists() and version.exists() else 0
    headers = {"Range": f"bytes={have}-", "If-Range": version.read_text()} if have else {}
    with client.stream("GET", url, headers={key: value for key, value in headers.items() if value}) as response:
        if response.status_code == httpx.codes.REQUESTED_RANGE_NOT_SATISFIABLE:
            if response.headers.get("Content-Range") == f"bytes */{have}":  # Nothing was missing.
                return
            partial.unlink(missing_ok=True)
        resumed = response.raise_for_status().status_code == httpx.codes.PARTIAL_CONTENT
        if resumed and not response.headers.get("Content-Range", "").startswith(f"bytes {have}-"):
            version.unlink(missing_ok=True)  # The next attempt asks for the whole file.
            raise httpx.RemoteProtocolError("the server sent another part of the file than was asked for")
        size = int(response.headers.get("Content-Length", 0)) or None
        with (
            partial.open("ab" if resumed else "wb") as file,
            progress.task(f"Fetching {partial.stem}", size) as step,
        ):
            version.write_text(response.headers.get("Last-Modified") or response.headers.get("ETag", ""))
            for chunk in response.iter_raw():
                step(file.write(chunk))


def _client() -> httpx.Client:
    """httpx reads every proxy variable here, also those that the request will not need."""
    headers = {"User-Agent": f"recx/{metadata.version('recbole-ext')}", "Accept-Encoding": "identity"}
    certificates = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # The operating system's own.
    try:
        return httpx.Client(headers=headers, timeout=_TIMEOUT, follow_redirects=True, verify=certificates)
    except (ValueError, httpx.InvalidURL) as error:
        reason = str(error).partition(" URL(")[0]  # The address may hold a password.
        names = ", ".join(sorted(name for name in os.environ if name.lower().endswith("_proxy")))
        raise ProxyError(f"one of the variables {names} is not understood ({reason})") from error


def _wait(state: tenacity.RetryCallState) -> float:
    """As long as the server asks for, within a limit."""
    error = state.outcome and state.outcome.exception()
    asked = error.response.headers.get("Retry-After", "") if isinstance(error, httpx.HTTPStatusError) else ""
    return min(int(asked), _LONGEST_WAIT) if asked.isdecimal() else _WAIT(state)


def _transfer(url: str, partial: Path, version: Path, progress: Progress) -> None:
    def size() -> int:
        return partial.stat().st_size if partial.exists() else 0

    furthest = size()

    def has_failed_enough(state: tenacity.RetryCallState) -> bool:
        """The count starts again whenever an attempt gets further than all before it."""
        nonlocal furthest
        if size() > furthest:
            furthest, state.attempt_number = size(), 1
        return state.attempt_number >= _ATTEMPTS

    retry = tenacity.retry_if_exception(_may_pass)
    try:
        with _client() as client:
            retrying = tenacity.Retrying(stop=has_failed_enough, wait=_wait, retry=retry, reraise=True)
            retrying(_attempt, client, url, partial, version, progress)
    except httpx.HTTPStatusError as error:
        raise OSError(f"the server answered {error.response.status_code} {error.response.reason_phrase}") from error
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        if refused := _refused_certificate(error):
            reason = getattr(refused, "verify_message", None) or refused
            raise CertificateError(f"the server's certificate was refused ({reason})") from error
        kept = f"it broke off after {size():,} bytes, which are kept: " if partial.exists() else ""
        raise OSError(f"{kept}{error}") from error


def download(url: str, path: Path, md5: str | None, progress: Progress) -> None:
    """`path` appears only when it is whole. Any failure is an OSError."""
    partial, version = (path.with_name(f"{path.name}.{suffix}") for suffix in ("partial", "version"))
    if not (md5 and partial.exists() and md5_of(partial) == md5):  # A command may have stopped after the last byte.
        _transfer(url, partial, version, progress)
        if md5 and (found := md5_of(partial)) != md5:
            partial.unlink()
            version.unlink()
            raise OSError(f"its MD5 is {found}, not the published {md5}")
    partial.replace(path)
    version.unlink(missing_ok=True)
