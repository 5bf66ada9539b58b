from playwright.sync_api import expect

from tests.node.api.live import MARKUP, WAITING


def test_a_job_shows_its_verdicts_by_shape_and_traces_them_to_a_transaction(page, api):
    page.goto(api.url + "/#/jobs/1")
    inspector = page.locator(".inspector")
    expect(inspector).to_contain_text("Fraud: signed two commitments")
    expect(page.locator(".grid")).to_contain_text("Round 1: exact replay contradicts its trace")
    shapes = page.locator(".grid path").evaluate_all("all => all.map(p => p.getAttribute('d'))")
    assert len(set(shapes)) == 6, "five verdicts, and a commitment that was never judged"
    assert page.locator(".chart circle").count() == 2
    notices = page.get_by_role("region", name="Notices")
    expect(notices).to_contain_text("lost its seat: Silent. " + MARKUP)
    expect(notices).to_contain_text("Appeal 1 restored")

    page.locator(".grid button.disputed").first.click()
    expect(inspector).to_contain_text("challenged on 2 segments: answered")
    page.keyboard.press("ArrowUp")
    expect(inspector).to_contain_text("pipeline 0 server, round 1")
    inspector.get_by_role("link", name="Accepted").click()
    closed = api.get("/v1/jobs/1/rounds")["items"][0]["closed"]["transaction"]
    expect(page.locator("main")).to_contain_text(closed)
    expect(page.locator("main")).to_contain_text("Round 1 closed at loss 0.7500")

    page.goto(api.url + "/#/jobs/2")
    expect(page.locator(".callout")).to_contain_text(WAITING)
    page.goto(api.url + "/#/jobs/9")
    expect(page.locator("main")).to_contain_text("There is no job 9")
