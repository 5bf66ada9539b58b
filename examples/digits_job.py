"""A job file: it sets `job`, and the `tdml` command does the rest.

    tdml plan examples/digits_job.py
    tdml run examples/digits_job.py --adversary scale

The data is scikit-learn's copy of Optical Recognition of Handwritten Digits, by E. Alpaydin and
C. Kaynak (UCI Machine Learning Repository, CC BY 4.0).
"""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

from tdml_client import Job

pixels, labels = load_digits(return_X_y=True)

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))

job = Job(
    model,
    name="Digits",
    train=(pixels / 16, labels),
    loss=F.cross_entropy,
    optimizer=torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9),
    batch_size=32,
    rounds=5,
    steps_per_round=40,
    pipelines=3,
    budget="1 ether",
)
