"""A page keeps up with a running job, and takes nothing from under its reader's hands."""

from playwright.sync_api import expect

from tests.contracts.world import ADDRESS, JOB


def announce(page, world, text):
    world.validator.announce(JOB, text)
    expect(page.locator("main")).to_contain_text(text)


def selection(page):
    return page.evaluate("getSelection().toString()")


def test_updates_go_on_and_keep_a_selection(page, running):
    world = running.world
    page.goto(running.url + "/#/jobs/1")
    page.locator("h1").select_text()
    announce(page, world, "first words")
    assert selection(page) == "digits"

    page.goto(running.url + "/#/ledger")
    expect(page.locator("h1")).to_have_text("Ledger")
    page.get_by_text("first words").select_text()
    announce(page, world, "a row above them")
    assert selection(page) == "first words"


def test_updates_go_on_and_keep_focus_typing_and_the_caret(page, running):
    page.goto(running.url + "/#/ledger")
    box, start = page.get_by_role("searchbox"), ADDRESS["validator"][:10]
    box.press_sequentially(f" {start}")
    box.press("Shift+ArrowLeft")
    page.wait_for_url(f"**/#/ledger?q={start}")
    announce(page, running.world, "while the box has focus")
    expect(box).to_be_focused()
    held = box.evaluate("box => [box.value, box.selectionStart, box.selectionEnd]")
    assert held == [f" {start}", 10, 11]

    link = page.get_by_role("row", name="while the box has focus").get_by_role("link").last
    link.focus()
    announce(page, running.world, "while a link has focus")
    expect(link).to_be_focused()


def test_a_click_lands_though_the_rows_change_while_the_button_is_down(page, running):
    page.goto(running.url + "/#/ledger")
    link = page.locator("tbody tr").first.get_by_role("link").last
    target = link.get_attribute("href")
    link.hover()
    page.mouse.down()
    with page.expect_request_finished(lambda request: "v1/ledger" in request.url):
        running.world.validator.announce(JOB, "a new first row")
    page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
    page.mouse.up()
    expect(page).to_have_url(f"{running.url}/{target}")
