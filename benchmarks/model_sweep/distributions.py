"""A draw from each of `torch.distributions`, with parameters that the model computes."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch import distributions as D

from benchmarks.model_sweep.check import Workload
from benchmarks.model_sweep.nn_modules import WIDTH, between, each

Make = Callable[[type, Tensor], D.Distribution]
TWO = "Beta Cauchy FisherSnedecor Gamma Gumbel InverseGamma Kumaraswamy Laplace LogNormal"
MAKERS: dict[str, Make] = {
    **each(f"{TWO} LogisticNormal Normal Pareto VonMises Weibull", lambda d, x: d(x + 4, x + 4)),
    **each("Chi2 Dirichlet Exponential HalfCauchy HalfNormal Poisson", lambda d, x: d(x)),
    **each("Bernoulli Categorical ContinuousBernoulli Geometric", lambda d, x: d(logits=x)),
    **each("OneHotCategorical OneHotCategoricalStraightThrough", lambda d, x: d(logits=x)),
    **each("Binomial Multinomial NegativeBinomial", lambda d, x: d(3, logits=x)),
    **each(
        "RelaxedBernoulli RelaxedOneHotCategorical", lambda d, x: d(torch.tensor(1.0), logits=x)
    ),
    "Independent": lambda d, x: d(D.Normal(x, x), 1),
    "LowRankMultivariateNormal": lambda d, x: d(x, x[..., None], x),
    "MixtureSameFamily": lambda d, x: d(D.Categorical(logits=x), D.Normal(x, x)),
    "MultivariateNormal": lambda d, x: d(x, torch.diag_embed(x)),
    "StudentT": lambda d, x: d(x + 4, x, x),
    "TransformedDistribution": lambda d, x: d(D.Normal(0 * x, x / 2), [D.TanhTransform()]),
    "Uniform": lambda d, x: d(-x, x),
}


def drawing(name: str) -> Workload:
    def use(_: nn.Module, x: Tensor) -> Tensor:
        distribution = MAKERS[name](getattr(D, name), x.sigmoid() + 0.5)
        drawn = distribution.rsample() if distribution.has_rsample else distribution.sample()
        parts = drawn, distribution.log_prob(drawn)
        return torch.cat([part.reshape(x.shape[0], -1).float().tanh() for part in parts], 1)

    return between(nn.Identity(), (WIDTH,), use)


DISTRIBUTIONS = {name: partial(drawing, name) for name in sorted(MAKERS)}
