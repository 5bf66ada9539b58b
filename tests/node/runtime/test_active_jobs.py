from types import SimpleNamespace

from tdml_node.runtime.active_jobs import ActiveJobs


def settled(number, timestamp):
    return SimpleNamespace(id=number, settled=SimpleNamespace(timestamp=timestamp))


def test_a_thousand_kept_jobs_cost_one_look_and_are_spent_in_order_of_settlement():
    ledger = SimpleNamespace(jobs={n: settled(n, 5000 - n) for n in range(1, 1001)})
    looks, kept_from = [], 0

    def keeps(job):
        looks.append(job.id)
        return job.settled.timestamp >= kept_from

    active_jobs = ActiveJobs(ledger, keeps)
    for job in active_jobs.live():
        active_jobs.retire(job)
    ledger.jobs[1001] = fresh = SimpleNamespace(id=1001, settled=None)
    looks.clear()
    assert (active_jobs.live(), looks, list(active_jobs.spent)) == ([fresh], [1000], [])

    kept_from = 4003
    assert (active_jobs.live(), list(active_jobs.spent)) == ([fresh], [1000, 999, 998])


def test_job_numbers_can_start_anywhere_and_have_gaps():
    ledger = SimpleNamespace(jobs={7: settled(7, 0)})
    active_jobs = ActiveJobs(ledger, lambda job: False)
    assert [job.id for job in active_jobs.live()] == [7]
    ledger.jobs |= {n: settled(n, 0) for n in (8, 12)}
    assert [job.id for job in active_jobs.live()] == [7, 8, 12]
