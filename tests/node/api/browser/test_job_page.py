import re

import pytest
from playwright.sync_api import expect

from tests.contracts.world import ADDRESS
from tests.node.api.live import MARKUP, WAITING


def test_a_job_shows_its_verdicts_by_shape_and_traces_them_to_a_transaction(page, api):
    page.goto(api.url + "/#/jobs/1")
    inspector = page.locator(".inspector")
    expect(inspector).to_contain_text("Fraud: signed two commitments")
    expect(page.locator(".grid")).to_contain_text("Round 1: exact replay contradicts its trace")
    shapes = page.locator(".grid path").evaluate_all("all => all.map(p => p.getAttribute('d'))")
    assert len(set(shapes)) == 6, "four verdicts, one undone, and work that was never judged"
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


def short(hex):
    return f"{hex[:6]}…{hex[-4:]}"


def visit(page, gallery, name, search=""):
    """The job's own part of the page, once it is drawn."""
    number = gallery.world.numbers[name]
    page.goto(f"{gallery.url}/#/jobs/{number}{search}")
    expect(page.locator(".lede")).to_contain_text(f"Job {number} ·")
    return page.locator("article")


def words_in(article):
    """With what only a pointer or a screen reader is told."""
    hidden = "all => all.map(each => `${each.title} ${each.ariaLabel}`).join(' ')"
    return article.inner_text() + article.locator("[title]").evaluate_all(hidden)


OF_TRAINING = r"top.\d|top.k|aggregat|loss|training"
MODES = {
    "staged": (
        ["local SGD in 2 stages", "stage 1 · 50%", "top 1 of 2", "Validation loss", "extends job"],
        r"window \d|member|replica|\b0 B",
    ),
    "coded": (
        ["coded gradient mode", "parameter server 1", "trainer 2", "waits for 2 of 3", "coset"],
        r"stage|top.\d|top.k|aggregat|pipeline",
    ),
    "async": (["asynchronous gradient mode", "staleness of at most 4"], r"stage|top.\d|pipeline"),
    "old gradient": (["gradient mode", "Servers and trainers"], r"stage|top.\d|pipeline"),
    "map": (["map job (predict)", "computing", "its results were taken"], OF_TRAINING + "|stage"),
    "old map": (["map job"], OF_TRAINING + "|stage"),
    "federated": (
        ["differential privacy", "Members", "member 1", "ε 3", "visits"],
        r"stage|pipeline|% of segments",
    ),
    "service": (
        ["serving", "Replicas", "Window 2 opened with 1 replica", "Window interval", "5,000 rows"],
        OF_TRAINING + r"|stage|pipeline|\bround\b|vacant|update",
    ),
    "old and new": (["unknown mode", "whether it trains a model or maps rows"], OF_TRAINING),
    "future": (["unknown mode", "'distil'"], OF_TRAINING),
    "junk": (["unknown mode", "notice cannot be read"], OF_TRAINING),
}


def test_each_mode_has_its_own_shape_and_words_and_fits_a_phone(page, gallery):
    page.set_viewport_size({"width": 360, "height": 740})
    for name, (said, untrue) in MODES.items():
        words = words_in(visit(page, gallery, name))
        assert [each for each in said if each not in words] == [], name
        assert re.findall(untrue + r"|undefined|\bNaN|\[object", words, re.I) == [], name
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, name

    page.goto(f"{gallery.url}/#/ledger?job={gallery.world.numbers['federated']}")
    expect(page.locator("main")).to_contain_text("Round 1 opened with 2 members")


def test_an_overturned_conviction_accuses_the_validator_and_no_longer_the_trainer(page, gallery):
    article = visit(page, gallery, "overturned")
    against, cleared = article.get_by_role("list", name="Penalties").get_by_role("listitem").all()
    expect(against).to_contain_text(
        f"To be slashed: validator {short(ADDRESS['validator'])}, 2 ETH"
    )
    expect(against).to_contain_text("convicted a seat wrongly")
    expect(cleared).to_contain_text(f"Conviction overturned: trainer {short(ADDRESS['t2'])}")
    expect(article.locator(".inspector")).to_contain_text("Cleared: the verdict against it was")
    assert "contradicts its trace" not in words_in(article)
    assert article.locator(".grid .fraud").count() == 0


def test_each_of_several_convictions_has_its_own_ruling(page, gallery):
    article = visit(page, gallery, "three convictions")
    cards = article.locator(".penalties li")
    for name, title, ruling in [
        ("t0", "To be slashed", "the panel upheld the verdict"),
        ("t1", "Conviction lapsed", "It keeps its bond"),
        ("t2", "Appeal pending", "unless the panel upholds"),
    ]:
        card = cards.filter(has_text=f"{title}: trainer {short(ADDRESS[name])}")
        expect(card).to_contain_text(ruling)
    expect(article.locator(".figures")).to_contain_text("At stake0.2 ETH2 convictions, 1 under")


def test_an_early_slash_heads_a_long_job_and_leads_to_its_round(page, gallery):
    card = visit(page, gallery, "long").locator(".penalties li")
    first = gallery.get(f"/v1/jobs/{gallery.world.numbers['long']}/rounds", round=1)["items"][0]
    expect(card).to_be_in_viewport(ratio=1)
    expect(card).to_contain_text(f"Slashed: trainer {short(ADDRESS['t2'])}, 0.1 ETH")
    expect(card).to_contain_text("In round 1: exact replay contradicts its trace")
    expect(card).to_contain_text(f"Verdict in {short(first['closed']['transaction'])}")
    columns, inspector = page.locator(".grid thead th a"), page.locator(".inspector")
    expect(columns).to_have_text([str(number) for number in range(4, 24)])

    card.get_by_role("link", name="round 1").click()
    expect(inspector).to_contain_text("Fraud: exact replay contradicts its trace")
    expect(inspector).to_be_in_viewport()
    page.reload()
    expect(inspector).to_contain_text("Fraud: exact replay contradicts its trace")
    page.get_by_role("link", name="Latest rounds").click()
    expect(columns.last).to_have_text("23")
    page.get_by_role("link", name="Earlier rounds").click()
    expect(columns).to_have_text([str(number) for number in range(1, 21)])
    assert page.url.endswith("page=1")
    page.go_back()
    expect(columns.last).to_have_text("23")

    visit(page, gallery, "long", "?page=99&round=x&seat=y")
    expect(columns.last).to_have_text("23")


@pytest.mark.parametrize(
    ("name", "state", "why"),
    [
        ("long", "completed", "refunded"),
        ("cancelled", "cancelled", "The client cancelled the job."),
        ("closed", "closed", "The owner closed the service."),
        ("expired", "expired", "left work unjudged"),
        ("failed", "out of attempts", "failed as often as the terms allow"),
        ("overturned", "overturned", "A panel ruled against the validator"),
    ],
)
def test_a_finished_job_has_no_label_of_one_that_runs(page, gallery, name, state, why):
    article = visit(page, gallery, name)
    expect(article.locator(".badge")).to_have_text(state)
    words = words_in(article)
    assert why in words
    running = r"hiring|next deadline|vacant|waiting|so far|\byet\b|\bworking|\b0 B|current model"
    assert re.findall(running, words, re.I) == []


def test_a_job_shows_its_prices_rollbacks_late_work_and_takeover(page, gallery):
    article = visit(page, gallery, "staged")
    stage = article.get_by_role("region", name="Prices").get_by_role("row", name="stage 1")
    expect(stage).to_contain_text("0.03 ETH0.045 ETH")
    expect(article.locator(".figures")).to_contain_text("Cost so far0.15 ETH")
    for said in ("Quorum1 of 2 pipelines", "Late work1 time, at 50%", "Judging extended1 time"):
        expect(article.get_by_role("region", name="Terms")).to_contain_text(said)

    card = visit(page, gallery, "rolled back").locator(".penalties li").last
    expect(card).to_contain_text("rounds 1 to 2 were undone")
    expect(card).to_contain_text(f"The bond of {short(ADDRESS['t2'])} pays 0.1 ETH")

    notices = visit(page, gallery, "taken over").get_by_role("region", name="Notices")
    expect(notices).to_contain_text(f"{short(ADDRESS['standby'])}, the standby, took the job over")
