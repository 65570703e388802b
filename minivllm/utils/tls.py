"""TLS for the server, and for its own commands as they call it."""

import functools
import ssl
from pathlib import Path
from typing import NoReturn

from minivllm.errors import SettingsError


def check_certificate(cert: Path, key: Path | None) -> None:
    """With no `key`, the certificate's file must hold it."""

    def refuse_password() -> NoReturn:  # or OpenSSL would ask for one on the terminal
        raise SettingsError(f"the TLS key in {key or cert} has a password; store it without one")

    for name, path in (("tls_cert", cert), ("tls_key", key or cert)):
        try:
            path.open("rb").close()
        except OSError as error:
            raise SettingsError(f"cannot read the {name} {path}: {error.strerror}") from None
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(cert, key, refuse_password)
    except ssl.SSLError as error:
        if error.reason == "KEY_VALUES_MISMATCH":
            raise SettingsError(
                f"the tls_key {key} is not the key of the tls_cert {cert}"
            ) from None
        files = f"{cert} and {key}" if key else f"{cert}, as there is no tls_key,"
        raise SettingsError(f"{files} must hold a certificate and its key, in PEM") from None


@functools.cache
def client_context(own_cert: Path | None = None) -> ssl.SSLContext:
    """Trust the system's authorities, or else only our own server's certificate, by any name."""
    try:
        context = ssl.create_default_context(cafile=own_cert)
    except OSError as error:
        raise SettingsError(f"cannot read the tls_cert {own_cert}: {error.strerror}") from None
    if own_cert:
        context.check_hostname = False
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    return context
