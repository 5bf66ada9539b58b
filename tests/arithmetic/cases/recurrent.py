from tests.arithmetic.cases import Case
from tests.arithmetic.cases.products import given

GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}
STEPS, ROWS, INPUTS, HIDDEN = 3, 2, 5, 4


def layers(kind, count=1, *, biases=True, both=False, batch_first=False, out=HIDDEN, dropout=0.0):
    directions, gates, shapes = 1 + both, GATES[kind] * HIDDEN, []
    for layer in range(count):
        own = [(gates, out * directions if layer else INPUTS), (gates, out)]
        shapes += (own + [(gates,)] * 2 * biases + [(out, HIDDEN)] * (out != HIDDEN)) * directions
    sequence = (ROWS, STEPS, INPUTS) if batch_first else (STEPS, ROWS, INPUTS)
    states = [(count * directions, ROWS, size) for size in (out, HIDDEN)]
    x, hidden, cell, *weights = given(sequence, *states, *shapes)
    state = [hidden, cell] if kind == "lstm" else hidden
    settings = biases, count, dropout, True, both, batch_first
    return Case(f"{kind}.input", x, state, weights, *settings, bits_only=bool(dropout))


def cell(kind, *, biases):
    gates, states = GATES[kind] * HIDDEN, [(ROWS, HIDDEN)] * 2
    shapes = [(gates, INPUTS), (gates, HIDDEN)] + [(gates,)] * 2 * biases
    x, hidden, memory, *weights = given((ROWS, INPUTS), *states, *shapes)
    return Case(f"{kind}_cell.default", x, [hidden, memory] if kind == "lstm" else hidden, *weights)


CASES = [
    *(layers(kind) for kind in GATES),
    layers("lstm", 2, both=True, batch_first=True, out=3),
    layers("lstm", biases=False, out=3),
    layers("gru", 2, biases=False, both=True),
    layers("rnn_tanh", 2, dropout=0.4),
    *(cell(kind, biases=True) for kind in GATES),
    cell("lstm", biases=False),
]
