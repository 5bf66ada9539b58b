"""Signing a PUT together with its length. obstore cannot, and its URLs would take any amount."""

from functools import cache
from typing import Any
from urllib.parse import parse_qs, urlsplit

from tdml.core import StorageError

_SOURCES = {"env", "assume-role-with-web-identity", "container-role"}
"""Those of botocore's that obstore has too. The machine's role must be asked for, as there."""


def sign_put(like: str, size_bytes: int, seconds: int, settings: frozenset[tuple[str, str]]) -> str:
    """`like` is a URL that obstore has signed for the object, and gives its place and region."""
    from botocore.auth import S3SigV4QueryAuth
    from botocore.awsrequest import AWSRequest
    from botocore.exceptions import BotoCoreError, ClientError

    region = parse_qs(urlsplit(like).query)["X-Amz-Credential"][0].split("/")[-3]
    request = AWSRequest("PUT", like.partition("?")[0], {"Content-Length": str(size_bytes)})
    try:
        credentials = _credentials(settings).get_frozen_credentials()
        S3SigV4QueryAuth(credentials, "s3", region, seconds).add_auth(request)
    except (BotoCoreError, ClientError) as error:
        raise StorageError(f"Cannot sign a URL: {type(error).__name__}.") from None
    return str(request.url)


@cache
def _credentials(settings: frozenset[tuple[str, str]]) -> Any:
    """They renew themselves."""
    from botocore.credentials import CredentialResolver, create_credential_resolver
    from botocore.exceptions import NoCredentialsError
    from botocore.session import Session

    session, sources = Session(), _SOURCES
    if endpoint := dict(settings).get("AWS_METADATA_ENDPOINT"):
        session.set_config_variable("ec2_metadata_service_endpoint", endpoint)
        sources = sources | {"iam-role"}
    providers = [
        each for each in create_credential_resolver(session).providers if each.METHOD in sources
    ]
    if (credentials := CredentialResolver(providers).load_credentials()) is None:
        raise NoCredentialsError
    return credentials
