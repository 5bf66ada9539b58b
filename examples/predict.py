"""Preprocess, predict and evaluate over a network, with a trainer that invents its results.

python examples/predict.py
"""

import torch
import torch.nn.functional as F
from torch import nn

from tdml_client import LocalNetwork

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 5))
raw, labels = torch.randn(2000, 20) * 7, torch.randint(5, (2000,))

with LocalNetwork(servers=2, trainers=3, adversaries=["gaussian"]) as network:
    client = network.client()
    rows = client.transform(lambda batch: F.normalize(batch, dim=1), raw, pipelines=2)
    scores = client.predict(model, rows, pipelines=2)
    print(client.evaluate(model, (rows, labels), loss=F.cross_entropy, pipelines=2))

print("Equal to the local model:", torch.allclose(scores, model(F.normalize(raw)), atol=1e-5))
