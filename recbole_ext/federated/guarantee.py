"""The differential privacy guarantee in a result: how it is computed, printed and trusted. It needs no PyTorch."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from recbole_ext.federated.settings import PrivacySettings

# In the history entry of every round with secret Gaussian noise. The first release's seeded rounds do not have it.
ROUNDS_ALLOWED = "rounds_allowed"
_SEEDED = "drawn from `seed`, which is stored with the run, so the noise can be reproduced and subtracted"
_NOT_COVERED = (
    "the scores, losses and counts in this result, and the choice of the kept round by them",
    "the clients' private weights and data, which the run folder holds",
    "the number of clients",
)


def _epsilon(settings: PrivacySettings, rounds: int) -> float:
    from opacus.accountants import RDPAccountant

    accountant = RDPAccountant()
    accountant.history = [(settings["noise_multiplier"], settings["client_fraction"], rounds)]
    with warnings.catch_warnings(action="ignore"):  # It warns when its bound may be loose, which is still a bound.
        return float(accountant.get_epsilon(settings["privacy_delta"]))


def guarantee(
    settings: PrivacySettings, history: Sequence[Mapping[str, Any]], unit: str, not_covered: Sequence[str]
) -> dict[str, Any]:
    """`privacy` in result.json. `unit` is what one client is, and `not_covered` what the task treats as public.

    Early stopping reads scores that have no noise, so epsilon is for the most rounds that the run was ever allowed.
    """
    if not settings["noise_multiplier"]:
        return {"mechanism": "laplace" if settings["laplace_noise"] else "none", "guarantee": "none", "epsilon": None}
    if seeded := sum(ROUNDS_ALLOWED not in entry for entry in history):
        void = f"none, because the noise and the client sample of {seeded} of the {len(history)} rounds were {_SEEDED}"
        return {"mechanism": "gaussian", "randomness": "seed", "guarantee": void, "epsilon": None}
    rounds = max([settings["rounds"], *(entry[ROUNDS_ALLOWED] for entry in history)])
    return {
        "mechanism": "gaussian",
        "randomness": "secret",
        "guarantee": f"per {unit}, for the server's weights in each of {rounds} allowed rounds, with a trusted server",
        "epsilon": round(_epsilon(settings, rounds), 4),
        "delta": settings["privacy_delta"],
        "rounds": rounds,
        "not_covered": [*_NOT_COVERED, *not_covered],
    }


def privacy_warnings(result: Mapping[str, Any]) -> list[str]:
    """What a reader of this result must be told about its privacy. The result may be of any task."""
    privacy = result.get("privacy") or {}
    if privacy.get("mechanism") != "gaussian" or privacy.get("randomness") == "secret":
        return []
    claim = "" if privacy.get("epsilon") is None else f", although its result states epsilon {privacy['epsilon']}"
    return [
        f"This run has no privacy guarantee{claim}. It has rounds from the first release of recx, whose noise and "
        f"client sample were {_SEEDED}. Its scores are still valid. Train a new run to get a guarantee."
    ]


def privacy_summary(result: Mapping[str, Any]) -> Iterator[str]:
    """The lines that `recx train` prints."""
    if void := privacy_warnings(result):
        yield from void
    elif privacy := result.get("privacy"):
        budget = f"epsilon {privacy['epsilon']} at delta {privacy['delta']}, " if privacy["epsilon"] is not None else ""
        yield f"Privacy guarantee: {budget}{privacy['guarantee']}"
        if "not_covered" in privacy:
            yield f"It does not cover: {'; '.join(privacy['not_covered'])}."
