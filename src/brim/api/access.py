"""Who may call: API keys, origins and TLS."""

import hmac
import ssl

from brim.api.routes import Headers
from brim.config.options import Options
from brim.errors import SetupError


def has_key(keys: tuple[str, ...], headers: Headers) -> bool:
    scheme, _, bearer = headers.get("Authorization", "").partition(" ")
    offered = bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
    return any(
        hmac.compare_digest(given.encode(errors="replace"), key.encode())
        for given in filter(None, offered)
        for key in keys
    )


def cors_headers(options: Options, headers: Headers, preflight: bool) -> dict[str, str]:
    """Nothing for an origin that is not allowed, which makes a browser refuse the call."""
    origin, origins = headers.get("Origin", ""), options.allowed_origins
    if not (origin and origin.isprintable() and ("*" in origins or origin in origins)):
        return {}
    anyone = "*" in origins and not options.allow_credentials
    answer = {"Access-Control-Allow-Origin": "*" if anyone else origin, "Vary": "Origin"}
    if options.allow_credentials:
        answer["Access-Control-Allow-Credentials"] = "true"
    if preflight:
        for name, allowed, asked in (
            ("Methods", options.allowed_methods, "Method"),
            ("Headers", (*options.allowed_headers, "Content-Type"), "Headers"),
        ):
            wanted = headers.get(f"Access-Control-Request-{asked}", "")
            echo = "*" in allowed and wanted.isprintable()
            answer[f"Access-Control-Allow-{name}"] = wanted if echo else ", ".join(allowed)
        answer["Access-Control-Max-Age"] = "600"
    return answer


def tls_context(options: Options) -> ssl.SSLContext | None:
    if not options.ssl_certfile:
        if options.ssl_keyfile or options.ssl_ca_certs or options.ssl_cert_reqs:
            raise SetupError("TLS needs --ssl-certfile.")
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.VerifyMode(options.ssl_cert_reqs)
    try:
        context.load_cert_chain(options.ssl_certfile, options.ssl_keyfile)
        if options.ssl_ca_certs:
            context.load_verify_locations(options.ssl_ca_certs)
    except OSError as error:
        raise SetupError(
            f"--ssl-certfile, --ssl-keyfile or --ssl-ca-certs could not be loaded: {error}"
        ) from None
    return context
