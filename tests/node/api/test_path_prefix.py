import httpx
import pytest

from tests.contracts.world import ADDRESS
from tests.node.api.reverse_proxy import PREFIX, reverse_proxy


@pytest.fixture(scope="module")
def http():
    with httpx.Client(trust_env=False, follow_redirects=True) as client:
        yield client


@pytest.mark.parametrize("strips_prefix", [True, False])
def test_links_in_answers_lead_back_through_the_proxy(api, http, strips_prefix):
    with reverse_proxy(api.port, strips_prefix=strips_prefix) as url:
        node = http.get(f"{url}/v1/nodes/{ADDRESS['t0']}").json()
        for link in (node["rewards"], node["registered"]["link"]):
            assert link.startswith(f"{PREFIX}/v1/")
            assert http.get(httpx.URL(url).join(link)).json()["items"]
        assert http.get(f"{url}/static/main.js").status_code == 200
    assert api.get(f"/v1/nodes/{ADDRESS['t0']}")["rewards"].startswith("/v1/")


def test_links_in_the_stream_have_the_prefix(api):
    first = api.get("/v1/ledger", order="asc", limit=1)["next_cursor"]
    with api.stream({"X-Forwarded-Prefix": "/a/, /b"}, cursor=first) as messages:
        entry = next(data for name, _, data in messages if name == "entry")
    assert entry["source"]["link"].startswith("/a/b/v1/ledger?")


@pytest.mark.parametrize("path", ["/v1/jobs/?limit=1", "/v1/jobs/1/", "/docs/", "/healthz/"])
def test_a_redirect_stays_under_a_prefix_that_the_proxy_does_not_name(api, http, path):
    bare, mark, query = path.partition("?")
    with reverse_proxy(api.port, tells_prefix=False) as url:
        response = http.get(url + path)
    assert (response.status_code, response.url) == (200, url + bare.rstrip("/") + mark + query)


def test_doubled_slashes_at_either_end_are_passed_over(api):
    assert api.http.get(f"{api.url}//v1/overview//").status_code == 200


@pytest.mark.parametrize("prefix", ["", "/", "http://localhost/tdml", "/two words"])
def test_a_prefix_that_is_no_path_is_passed_over(api, prefix):
    job = api.http.get("/v1/jobs/1", headers={"X-Forwarded-Prefix": prefix}).json()
    assert job["posted"]["link"].startswith("/v1/")
