"""Train a model over a network, serve it on two replicas, and query it from Python and over HTTP.

    python examples/serve.py

The data is scikit-learn's copy of Optical Recognition of Handwritten Digits, by E. Alpaydin and
C. Kaynak (UCI Machine Learning Repository, CC BY 4.0).
"""

import json
import urllib.request

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

from tdml_client import Job, LocalNetwork

network = LocalNetwork(servers=2, trainers=2)

pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
pixels = (pixels / 16).float()
train, (rows, digits) = (pixels[:1500], labels[:1500]), (pixels[1500:], labels[1500:])

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
job = Job(model, train=train, loss=F.cross_entropy, optimizer=optimizer, epochs=8, batch_size=32)

with network:
    client = network.client()
    model.load_state_dict(client.submit(job).wait().state_dict)

    with client.serve(model, example=rows, replicas=2, name="digits") as service:
        scores = service.predict(rows)
        print(f"Accuracy: {(scores.argmax(1) == digits).float().mean():.3f}")
        print("Equal to the local model:", torch.allclose(scores, model(rows), atol=1e-4))

        # Any client of the Open Inference Protocol can do the same.
        row = {"name": "input", "datatype": "FP32", "shape": [1, 64], "data": rows[0].tolist()}
        request = urllib.request.Request(
            f"{service.url}/v2/models/{service.name}/infer",
            json.dumps({"inputs": [row]}).encode(),
            {"Content-Type": "application/json"},
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
            (output,) = json.load(answer)["outputs"]
        print(f"Over HTTP, a {digits[0]} is read as a {torch.tensor(output['data']).argmax()}")

    print(f"Serving cost {service.cost / 10**18:.6f} ether")
