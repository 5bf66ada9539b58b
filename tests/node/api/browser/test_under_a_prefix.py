import pytest
from playwright.sync_api import expect

from tests.contracts.world import JOB
from tests.node.api.browser.test_openapi_viewer import try_a_job_in_the_viewer
from tests.node.api.reverse_proxy import reverse_proxy


def test_pages_and_the_stream_work_under_a_prefix_typed_without_its_slash(page, running):
    with reverse_proxy(running.port, tells_prefix=False) as url:
        with page.expect_response(f"{url}/v1/stream") as stream:
            page.goto(f"{url}#/jobs/1", wait_until="commit")
        assert stream.value.status == 200
        expect(page).to_have_url(f"{url}/#/jobs/1")
        expect(page.locator("h1")).to_have_text("digits")
        page.get_by_role("link", name="Ledger", exact=True).click()
        running.world.validator.announce(JOB, "through the proxy")
        expect(page.locator("main")).to_contain_text("through the proxy")
        links = page.locator("a").evaluate_all("all => all.map((link) => link.href)")
        assert links and all(link.startswith(f"{url}/") for link in links)


@pytest.mark.exhaustive
def test_the_openapi_viewer_works_under_a_prefix(page, api):
    with reverse_proxy(api.port, tells_prefix=False) as url:
        try_a_job_in_the_viewer(page, url)


@pytest.mark.exhaustive
def test_a_page_polls_where_a_proxy_holds_the_stream_back(page, running):
    with reverse_proxy(running.port, buffers=True) as url:
        page.goto(f"{url}/#/ledger")
        expect(page.locator("h1")).to_have_text("Ledger")
        running.world.validator.announce(JOB, "with no stream")
        expect(page.locator("main")).to_contain_text("with no stream")
