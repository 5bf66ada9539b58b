"""Finding a bucket's region. obstore follows no redirect, and a signed URL names the region."""

import contextlib
import http.client
import re
import urllib.request

_ANSWER_SECONDS = 5.0


def region_named_by(signed_head_url: str) -> str | None:
    """The region that the server names in refusing the request, if it does."""
    # No handler for redirects, and none that logs the URL.
    opener = urllib.request.OpenerDirector()
    opener.add_handler(urllib.request.ProxyHandler())
    opener.add_handler(urllib.request.HTTPHandler())
    opener.add_handler(urllib.request.HTTPSHandler())
    request = urllib.request.Request(signed_head_url, method="HEAD")
    with (
        contextlib.suppress(OSError, ValueError, http.client.HTTPException),
        opener.open(request, timeout=_ANSWER_SECONDS) as answer,
    ):
        region: str = answer.headers.get("x-amz-bucket-region", "")
        if answer.status in (301, 307, 400, 403) and re.fullmatch(r"[a-z0-9-]{1,40}", region):
            return region
    return None
