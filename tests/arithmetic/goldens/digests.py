"""What portable arithmetic must give on every machine, and how to compute each such result."""

import json
from functools import cache, partial

import torch

from tdml.arithmetic import arithmetic_named
from tdml.arithmetic.portable.examples import answer_of
from tdml.arithmetic.portable.kernel import KERNELS
from tdml.arithmetic.portable.modules import import_all
from tdml.graph.operators import operator
from tests.arithmetic.cases import all_cases
from tests.arithmetic.checks import results
from tests.arithmetic.goldens.jobs import FOLDER, Play, stored_jobs

FILE = FOLDER / "digests.json"
_DIGITS = 12
_CPU = torch.device("cpu")


def job_checks(native=False):
    """Functions by name, each of which gives digests by field, in the order of computing."""
    jobs, blobs = stored_jobs()

    def play(job, arithmetic):
        found = Play(job, blobs, "native" if native else arithmetic).results()
        return {field: digest[:_DIGITS] for field, digest in found.items()}

    return {
        f"job/{name}/{arithmetic}": partial(play, job, arithmetic)
        for name, job in jobs.items()
        for arithmetic in job["arithmetics"]
    }


def operator_checks(native=False):
    """Each has a field for every case of its operator, which covers results and gradients."""

    def digest(case):
        chosen = arithmetic_named("native" if native else case.arithmetic)
        call = chosen.operator(case.name, operator(case.name).call)
        with chosen.seeded(0, _CPU):
            return answer_of(lambda: results(call, case.args, case.kwargs), [()])[:_DIGITS]

    def digests(cases):
        return {name: digest(case) for name, case in cases.items()}

    grouped = {}
    for name, case in all_cases().items():
        grouped.setdefault(f"operator/{case.name}", {})[name] = case
    return {name: partial(digests, grouped[name]) for name in sorted(grouped)}


def kernel_checks(native=False):
    """Their known answers are in the source, and no kernel has a native form."""
    import_all("definition")
    return {_name(each): lambda each=each: {"answer": each.answer_on(_CPU)} for each in KERNELS}


CHECKS = {"kernel": kernel_checks, "job": job_checks, "operator": operator_checks}


@cache
def expected():
    import_all("definition")
    answers = {_name(each): {"answer": each.answer} for each in KERNELS}
    return answers | json.loads(FILE.read_text())


def differences(name, found):
    """The fields that are not as recorded."""
    recorded = expected().get(name, {})
    return [field for field in found | recorded if found.get(field) != recorded.get(field)]


def _name(kernel):
    return f"kernel/{kernel.__module__.rpartition('.')[2]}.{kernel.name}"
