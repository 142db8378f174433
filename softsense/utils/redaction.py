"""Registers secrets as they are read, and redacts them from log lines and messages."""

import html
import json
import re
from urllib.parse import quote, quote_plus, unquote, unquote_plus

_secrets: set[str] = set()
_URL_PASSWORD = re.compile(r"(://[^/\s:@]{0,500}:)\S{1,500}@")
_URL_QUERY = re.compile(r"(://[^\s?]{0,500}\?)\S+")
_AUTHORIZATION_HEADER = re.compile(r"(authorization\W{1,9}(?:basic|bearer|token) )[^\s\"']+", re.IGNORECASE)
_CREDENTIAL_PARAMETER = re.compile(
    r"[?&;](?:p|pwd|sig|code|auth|[\w-]*(?:pass|password|passwd|secret|token|key|signature))=([^&;#]{4,})",
    re.IGNORECASE,
)


def register_secret(secret: str) -> str:
    """A server or a library may quote one line of `secret` or, if it is a URL, one component."""
    parts = secret.splitlines()
    if "://" in secret:
        register_url_credentials(secret)
        parts += re.split(r"[/?&;=#]", secret.partition("://")[2])[1:]  # the host says which server failed
    for part in secret, secret.strip(), *filter(_is_token_like, parts):
        _register_encodings(part)
    return secret


def register_url_credentials(url: str) -> None:
    """Register the password in `url`, and the values of query parameters that are named like credentials."""
    passwords = re.findall(r"://[^/:@]*:(.+)@", url.partition("?")[0])
    for value in passwords + _CREDENTIAL_PARAMETER.findall(url) + _CREDENTIAL_PARAMETER.findall(unquote(url)):
        _register_encodings(value)


def _is_token_like(text: str) -> bool:
    """Redacting a short or ordinary word, such as "v1" or "services", would garble every message."""
    return len(text) >= 8 and not re.fullmatch("[a-z]{,15}", text)


def _register_encodings(secret: str) -> None:
    for text in filter(str.strip, {secret, unquote(secret), unquote_plus(secret)}):
        data = text.encode(errors="replace")
        _secrets.update({text, quote(data), quote(data, safe=""), quote_plus(data), html.escape(text)})
        _secrets.update({repr(text)[1:-1], ascii(text)[1:-1], repr(data)[2:-1], json.dumps(text)[1:-1]})


def redact_secrets(text: str) -> str:
    """Call this before truncating `text`: a secret that is cut in two is no longer recognized."""
    for secret in sorted(_secrets, key=len, reverse=True):
        text = text.replace(secret, "***")
    text = _URL_QUERY.sub(r"\1***", _URL_PASSWORD.sub(r"\1***@", text))
    return _AUTHORIZATION_HEADER.sub(r"\1***", text)


def format_error(error: BaseException) -> str:
    """Return the message of `error` as one line of at most 600 characters, with secrets redacted."""
    return " ".join(redact_secrets(str(error) or type(error).__name__).split())[:600]
