from playwright.sync_api import expect


def try_a_job_in_the_viewer(page, url):
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    page.goto(f"{url}/docs")
    route = page.locator(".opblock", has=page.locator('[data-path="/v1/jobs/{id}/rounds"]'))
    route.locator(".opblock-summary-control").click()
    for name in ("id", "limit", "cursor", "order"):
        expect(route.locator(f'[data-param-name="{name}"]')).to_be_visible()
    route.get_by_role("button", name="Try it out").click()
    route.locator('[data-param-name="id"] input').fill("1")
    with page.expect_response(f"{url}/v1/jobs/1/rounds?*") as answered:
        route.get_by_role("button", name="Execute").click()
    assert answered.value.status == 200
    expect(route.locator(".live-responses-table")).to_contain_text("next_cursor")
    assert [each for each in urls if not each.startswith((f"{url}/", "blob:", "data:"))] == []


def test_the_viewer_lists_parameters_tries_a_route_and_calls_no_other_host(page, api):
    try_a_job_in_the_viewer(page, api.url)
    stream = page.locator(".opblock", has=page.locator('[data-path="/v1/stream"]'))
    stream.locator(".opblock-summary-control").click()
    expect(stream.locator('[data-param-name="kind"]')).to_be_visible()
    expect(stream.get_by_role("button", name="Try it out")).to_have_count(0)
