"""The demo's job: a small CNN that reads handwritten digits."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits  # type: ignore[import-untyped]
from torch import Tensor, nn

from tdml_client.job import Job

CREDIT = (
    "Optical Recognition of Handwritten Digits, by E. Alpaydin and C. Kaynak "
    "(UCI Machine Learning Repository, CC BY 4.0), as shipped with scikit-learn"
)
_VALIDATION_ROWS, _TEST_ROWS = 200, 300


class Digits:
    """The test rows never leave this process: they are neither trained on nor used for scores."""

    def __init__(self, pipelines: int) -> None:
        torch.manual_seed(0)
        pixels, labels = load_digits(return_X_y=True)
        order = torch.randperm(len(labels))
        sizes = [len(labels) - _VALIDATION_ROWS - _TEST_ROWS, _VALIDATION_ROWS, _TEST_ROWS]
        images = torch.tensor(pixels, dtype=torch.float32).reshape(-1, 1, 8, 8) / 16
        train, validation, self.test = zip(
            images[order].split(sizes), torch.tensor(labels)[order].split(sizes), strict=True
        )
        model = nn.Sequential(
            *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
            *(nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Flatten(), nn.Dropout(0.2), nn.Linear(512, 10)),
        )
        self.job = Job(
            model,
            name="Handwritten digits",
            train=train,
            validation=validation,
            loss=F.cross_entropy,
            optimizer=torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9),
            batch_size=32,
            rounds=5,
            steps_per_round=20,
            pipelines=pipelines,
            round_timeout=60,
        )

    @torch.no_grad()
    def test_accuracy(self, state_dict: dict[str, Tensor]) -> float:
        model, (images, labels) = self.job.model, self.test
        model.load_state_dict(state_dict)
        return int((model.eval()(images).argmax(1) == labels).sum()) / len(labels)
