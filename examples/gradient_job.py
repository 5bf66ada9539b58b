"""An embedding table on sharded parameter servers. Only its touched rows travel.

tdml run examples/gradient_job.py
"""

import torch
import torch.nn.functional as F
from torch import nn

from tdml_client import Job

torch.manual_seed(0)
words = torch.randint(200, (4000, 6))
labels = (words[:, 0] % 2).long()
model = nn.Sequential(nn.Embedding(50_000, 8), nn.Flatten(), nn.Linear(48, 2))

job = Job(
    model,
    train=(words, labels),
    loss=F.cross_entropy,
    optimizer=torch.optim.Adam(model.parameters(), lr=0.05),
    mode="gradient",
    pipelines=3,
    servers=2,
    consistency=4,  # no gradient is applied more than 4 versions late
    rounds=2,
    steps_per_round=10,
)
