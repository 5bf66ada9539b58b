from playwright.sync_api import expect

from tests.contracts.world import ADDRESS
from tests.node.api.live import MARKUP

PAGES = {
    "/#/jobs/1": MARKUP,
    "/#/jobs/2": "waits",
    "/#/jobs/3": "Job 3",
    "/#/nodes": "Nodes",
    f"/#/nodes/{ADDRESS['t1'].lower()}": "Trainer",
    "/#/rewards": "Rewards",
    "/#/ledger": "Ledger",
}


def test_every_page_fits_a_phone_keeps_markup_as_text_and_calls_no_other_host(page, api):
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    page.set_viewport_size({"width": 360, "height": 740})
    assert "default-src 'none'" in page.goto(api.url).headers["content-security-policy"]
    for path, title in PAGES.items():
        page.goto(api.url + path)
        expect(page.locator("h1").last).to_contain_text(title)
        assert page.locator("main img, main b").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, path
        assert not any(word in page.inner_text("main") for word in ("undefined", "NaN", "[object"))
    assert all(url.startswith(api.url) for url in urls)
