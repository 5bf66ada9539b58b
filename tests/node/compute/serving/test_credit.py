from tdml.serving.answers import Request, SignedRequest
from tdml_node.compute.serving.credit import Credit


def credit_with(paid=0, payable=100, limit=10):
    credit = Credit()
    credit.open_window(paid, payable, limit)
    return credit


def acknowledge(credit, rows):
    credit.note(SignedRequest(Request(1, 0, 0, 0, "", rows), b""))


def test_a_new_seat_goes_on_from_the_pipelines_total():
    acknowledge(credit := credit_with(paid=500, payable=600), 520)
    assert credit.take(10) is None
    assert "has answered 10 rows" in credit.take(1)


def test_an_owner_cannot_sign_again_for_rows_that_were_paid():
    acknowledge(credit := credit_with(paid=500, payable=600), 0)
    assert "not acknowledged" in credit.take(1)


def test_a_total_that_no_window_could_pay_buys_no_work():
    acknowledge(credit := credit_with(), 110)
    assert "this window can pay for" in credit.take(1)


def test_rows_that_were_lost_or_not_answered_do_not_count_for_good():
    credit = credit_with()
    credit.take(10)
    credit.give_back(4)
    assert (credit.take(4), bool(credit.take(1))) == (None, True)
    credit.open_window(0, 100, 10)
    assert credit.take(10) is None
