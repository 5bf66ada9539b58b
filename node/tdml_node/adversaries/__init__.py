"""Nodes that misbehave on purpose, for demos, tests and benchmarks. Each wraps an honest one."""

from tdml.protocol.terms import Role

ADVERSARIES = {
    Role.TRAINER: (
        *("zero", "mean-shift", "gaussian", "sign-flip", "scale", "nan", "alie", "ipm", "copy"),
        *("label-flip", "backdoor", "lazy", "one-segment", "one-segment-alie", "last-segment"),
        *("false-profile", "bad-activations", "bad-gradients", "two-faced", "forged-state"),
        *("idle", "idle-by-nan", "idle-by-zeros", "escalate", "open-nothing", "forged-feedback"),
        *("silent", "slow", "stonewall", "stall", "sleeper", "equivocate", "never-deliver"),
        *("wrong-answer", "wrong-last-stage", "false-failure"),
    ),
    Role.SERVER: (
        "alter-relay",
        "withhold-relay",
        "withhold-commitments",
        "swap-update",
        "bad-weights",
    ),
    Role.VALIDATOR: (
        "false-conviction",
        "withhold-wages",
        "false-model",
        "blind",
        "false-absence",
        "skip-audits",
        "hide-evidence",
        "keep-model",
        "keep-model-from-all",
        "silent-member",
        "guessing-member",
        "empty-standby",
    ),
}
